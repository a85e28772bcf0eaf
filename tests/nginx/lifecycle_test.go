package nginx

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func createBurstRules(section string, burst int) string {
	return fmt.Sprintf("%s[limit.api]\nrules = ['token-bucket 1/day burst %d']\n", section, burst)
}

func TestUsageSurvivesReloadsKillsAndRestarts(t *testing.T) {
	t.Parallel()
	for backend, section := range sharedBackends {
		t.Run(backend, func(t *testing.T) {
			s := startServer(t, settings{
				rules:          createBurstRules(section, 100),
				locations:      apiLocation,
				workerCount:    3,
				isDaemon:       true,
				expectedAlerts: "exited on signal 9",
			})
			assertEqual(t, "the admitted count at the start", sumCounts(s.countAdmissions("/api", 20)), 20)
			s.reload()
			assertEqual(t, "the admitted count after a reload", sumCounts(s.countAdmissions("/api", 20)), 20)
			s.killWorkers()
			assertEqual(t, "the admitted count after a kill", sumCounts(s.countAdmissions("/api", 20)), 20)
			s.stop(syscall.SIGQUIT)
			s.start()
			assertEqual(t, "the admitted count after a restart", sumCounts(s.countAdmissions("/api", 100)), 40)
			s.writeFile("rules.toml", createBurstRules(section, 110))
			s.reload()
			assertEqual(t, "the admitted count under a higher limit", sumCounts(s.countAdmissions("/api", 100)), 10)
		})
	}
}

func TestKillsUnderLoadNeverAdmitTooMany(t *testing.T) {
	t.Parallel()
	const burst, clientCount = 1500, 8
	s := startServer(t, settings{
		rules:          createBurstRules(hostSection, burst),
		locations:      apiLocation,
		workerCount:    2,
		expectedAlerts: "exited on signal 9",
	})
	statuses := make(chan int)
	for range clientCount {
		go func() {
			for status := 0; status != 429 && t.Context().Err() == nil; {
				status = s.sendRequest(t.Context(), request{path: "/api"}).status
				select {
				case statuses <- status:
				case <-t.Context().Done():
				}
			}
		}()
	}
	counts := map[int]int{}
	for counts[429] < clientCount && counts[200] <= burst && counts[0] <= burst {
		status := <-statuses
		counts[status]++
		if status == 200 && counts[200]%300 == 0 {
			s.killWorkers()
		}
	}
	// A request that a kill has cut off has the status 0, and may have been counted.
	if counts[200] > burst || counts[200]+counts[0] < burst || counts[429] != clientCount {
		t.Errorf("the counts by status are %v, expected %d admissions, less at most the failures", counts, burst)
	}
}

// resourceCounts are the resources of a process that a reload must not leak.
type resourceCounts struct{ threads, descriptors, mappings, hostFileMappings int }

func countResources(t *testing.T, pid int) resourceCounts {
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	requireNoError(t, err)
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	requireNoError(t, err)
	mappings := readProcessFile(pid, "maps")
	return resourceCounts{len(threads), len(descriptors), strings.Count(mappings, "\n"), strings.Count(mappings, "/limits\n")}
}

func TestReloadsLeakNothingInTheMaster(t *testing.T) {
	t.Parallel()
	// The allocator's arenas and the cache of thread stacks vary by a few mappings, and a leak would
	// add at least one for each reload.
	const warmUpCount, reloadCount = 5, 20
	s := startServer(t, settings{
		rules: createBurstRules(redisSection+hostSection, 1000) +
			"[limit.uploads]\nrules = ['in-flight 5']\nshared = false\n",
		locations:      "location /api { limitry_limit api; limitry_limit uploads; empty_gif; }" + adminLocation,
		isDaemon:       true,
		expectedAlerts: `unknown "undefined" variable`,
	})
	for range warmUpCount {
		s.reload()
	}
	before := countResources(t, s.masterPID)
	if before.hostFileMappings == 0 {
		t.Fatal("the master has no mapping of the host file, expected at least 1")
	}
	for range reloadCount {
		s.reload()
		s.assertStatuses("/api", 200)
	}
	// nginx rejects this configuration after the module has opened its registry.
	s.locations += "location /invalid { return 200 $undefined; }"
	s.writeConfig()
	for index := range 3 {
		requireNoError(t, syscall.Kill(s.masterPID, syscall.SIGHUP))
		waitUntil(t, "the reload has failed", func() bool { return strings.Count(s.readFile("error.log"), "[emerg]") > index })
	}

	var after resourceCounts
	defer func() { t.Logf("the master had %+v before the reloads, and %+v after", before, after) }()
	waitUntil(t, "the master has no more resources than before", func() bool {
		after = countResources(t, s.masterPID)
		return after.threads <= before.threads && after.descriptors <= before.descriptors &&
			after.hostFileMappings == before.hostFileMappings && after.mappings < before.mappings+reloadCount
	})
	assertEqual(t, "the usage", s.getUsage("api"), reloadCount)
}

func TestAFailedReloadKeepsTheRunningLimits(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:          createBurstRules(hostSection, 3),
		httpDirectives: "limitry_rules rules.toml watch=off;",
		locations:      apiLocation,
		expectedAlerts: "limitry_rules",
	})
	for expectedMessage, rules := range map[string]string{
		"line 2":                "[limit.api]\nrules = ['token-bucket 5/fortnight']",
		"cannot open host.path": createBurstRules("[host]\npath = '@DIRECTORY@/absent/limits'\n", 100),
	} {
		s.writeFile("rules.toml", rules)
		requireNoError(t, syscall.Kill(s.masterPID, syscall.SIGHUP))
		s.waitForLog("error.log", expectedMessage)
		s.assertStatuses("/api", 200)
	}
	s.assertStatuses("/api", 200, 429)
}

func TestAnOldWorkerCompletesItsDelayedRequest(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:     hostSection + "[limit.api]\nrules = ['leaky-bucket 1/3s queue 2']",
		locations: apiLocation + adminLocation,
	})
	oldWorker := s.assertStatuses("/api", 200).header.Get("X-Worker")
	delayed := s.startRequest(request{path: "/api"})
	s.waitForUsage("api", 2)
	s.reload()
	assertHeaders(t, delayed.assertStatus(t, 200), map[string]string{"X-Worker": oldWorker})
}

func TestWorkersApplyAnEditOfTheRulesFile(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:          createBurstRules(hostSection, 10),
		locations:      apiLocation,
		workerCount:    2,
		isDaemon:       true,
		expectedAlerts: "exited on signal 9",
	})
	unwatched := startServer(t, settings{
		rules:          createBurstRules(hostSection, 10),
		httpDirectives: "limitry_rules rules.toml watch=off;",
		locations:      apiLocation,
	})
	assertEqual(t, "the admitted count", sumCounts(s.countAdmissions("/api", 40)), 10)

	editedRules := createBurstRules(hostSection, 30) + "header_suffix = 'Calls'"
	unwatched.writeFile("rules.toml", editedRules)
	s.writeFile("rules.toml", editedRules)
	waitUntil(t, "both workers have reloaded", func() bool {
		return strings.Count(s.readFile("error.log"), "limitry: the rules have been reloaded") == 2
	})
	assertHeaders(t, s.assertStatuses("/api", 200), map[string]string{"X-RateLimit-Limit-Calls": "30", "X-RateLimit-Limit": ""})
	// The master of a daemon still has the first rules, so these workers must load the file.
	s.killWorkers()
	assertEqual(t, "the admitted count after the edit", sumCounts(s.countAdmissions("/api", 60)), 19)
	assertHeaders(t, unwatched.assertStatuses("/api", 200), map[string]string{"X-RateLimit-Limit": "10"})

	s.writeFile("rules.toml", "[limit.api")
	s.waitForLog("error.log", "limitry: reload failed")
	s.assertStatuses("/api", 429)
}

func TestARulesFileThatOnlyRootCanReadIsApplied(t *testing.T) {
	t.Parallel()
	s := createServer(t, settings{rules: oneRequestRules, locations: apiLocation})
	requireNoError(t, os.Chmod(filepath.Join(s.directory, "rules.toml"), 0o600))
	s.start()
	s.assertStatuses("/api", 200, 429)
	s.waitForLog("error.log", "Permission denied")
}

func TestCacheHelpersIgnoreTheModule(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:          createBurstRules(redisSection, 2),
		httpDirectives: "limitry_rules rules.toml; proxy_cache_path cache keys_zone=pages:1m;",
		locations:      "location /api { limitry_limit api; proxy_cache pages; proxy_cache_valid 1h; proxy_pass @UPSTREAM@; }",
	})
	// The second response is from the cache, and has its own request's headers.
	assertHeaders(t, s.assertStatuses("/api", 200, 200), map[string]string{"X-RateLimit-Remaining": "0"})
	s.reload()
	s.assertStatuses("/api", 429)
}
