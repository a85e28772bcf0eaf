package nginx

import (
	"os/user"
	"strings"
	"testing"
)

const apiLocation = "location /api { limitry_limit api; empty_gif; }\n"

func TestUnprivilegedWorkersShareOneCount(t *testing.T) {
	t.Parallel()
	for name, section := range sharedBackends {
		t.Run(name, func(t *testing.T) {
			s := startServer(t, settings{
				rules:       section + "[limit.api]\nrules = ['token-bucket 1/day burst 150']",
				locations:   apiLocation,
				workerCount: 4,
				isDaemon:    true,
			})
			account, err := user.Lookup(workerUser)
			requireNoError(t, err)
			assertContains(t, readProcessFile(s.masterPID, "status"), "Uid:\t0\t0\t")
			for _, pid := range s.listWorkers() {
				assertContains(t, readProcessFile(pid, "status"), "Uid:\t"+account.Uid+"\t"+account.Uid+"\t")
			}

			counts := s.countAdmissions("/api", 400)
			assertEqual(t, "the number of workers that responded", len(counts), 4)
			assertEqual(t, "the admitted count", sumCounts(counts), 150)
			assertEqual(t, "the number of warnings", strings.Count(s.readFile("error.log"), "separately"), 0)
		})
	}
}

func TestEachWorkerCountsAProcessLimitAndTheLogSaysSo(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:       "[limit.'a&b']\nrules = ['token-bucket 1/day burst 10']",
		locations:   "location /api { limitry_limit a&b; empty_gif; }",
		workerCount: 2,
	})
	counts := s.countAdmissions("/api", 200)
	assertEqual(t, "the number of workers that responded", len(counts), 2)
	for worker, count := range counts {
		assertEqual(t, "the admitted count of worker "+worker, count, 10)
	}
	assertContains(t, s.readFile("error.log"), `each of the 2 workers counts the limit "a&b" separately`)
}

func TestSeveralLimitsAreChargedTogetherOrNotAtAll(t *testing.T) {
	t.Parallel()
	for name, sections := range map[string]string{
		"host":           hostSection + "[limit.site]\n",
		"redis":          redisSection + "[limit.site]\n",
		"redis and host": redisSection + hostSection + "[limit.site]\nshared = false\n",
	} {
		t.Run(name, func(t *testing.T) {
			s := startServer(t, settings{
				rules: sections + "rules = ['token-bucket 1/day burst 5']\n" +
					"[limit.user]\nrules = ['token-bucket 1/day burst 100', 'token-bucket 1/h burst 2']",
				locations: adminLocation + `
					location /api { limitry_limit site; limitry_limit user key=$arg_user; empty_gif; }
					location /one { limitry_limit user key=$arg_user; empty_gif; }`,
				workerCount: 2,
			})
			s.assertStatuses("/api?user=alice", 200, 200, 429, 429)
			s.waitForLog("access.log", "/api?user=alice 429 refused user over_limit")
			s.assertStatuses("/one?user=alice", 429)
			s.waitForLog("access.log", "/one?user=alice 429 refused user over_limit")
			s.waitForUsage("site", 2)
			s.assertStatuses("/api?user=bob", 200, 200)
			s.assertStatuses("/api?user=carol", 200, 429)
			s.waitForLog("access.log", "/api?user=carol 429 refused site over_limit")
			s.assertStatuses("/one?user=carol", 200, 429)
		})
	}
}

func TestModesAndListsAreLogged(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules: hostSection + `
			[limit.trial]
			rules = ['token-bucket 1/day']
			mode = 'shadow'
			[limit.login]
			rules = ['token-bucket 1/day', 'lockout 15min']
			blocked = ['mallory']`,
		locations: `
			location /trial { limitry_limit trial; empty_gif; }
			location /login { limitry_limit login key=$arg_user; limitry_status 503; limitry_log_level error; empty_gif; }`,
	})
	s.assertStatuses("/status", 200)
	s.assertStatuses("/trial", 200, 200)
	s.assertStatuses("/login?user=alice", 200, 503, 503)
	s.assertStatuses("/login?user=mallory", 503)
	for _, line := range []string{
		"/status 200 - - -",
		"/trial 200 allowed - -",
		"/trial 200 would_refuse trial over_limit",
		"/login?user=alice 503 refused login locked_out",
		"/login?user=mallory 503 refused login blocked",
	} {
		s.waitForLog("access.log", line+"\n")
	}
	assertContains(t, s.readFile("error.log"), "[error]", `request denied by limit "login", client: 127.0.0.1`)
}
