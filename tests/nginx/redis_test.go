package nginx

import (
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// stallRedis stops the Redis process, until the function that it returns is called or the test ends.
// A test that calls it must not be parallel.
func stallRedis(t *testing.T) (resume func()) {
	pid, err := strconv.Atoi(os.Getenv("REDIS_PID"))
	requireNoError(t, err)
	resume = func() { requireNoError(t, syscall.Kill(pid, syscall.SIGCONT)) }
	t.Cleanup(resume)
	requireNoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	waitUntil(t, "Redis has stopped", func() bool { return strings.Contains(readProcessFile(pid, "status"), "(stopped)") })
	return resume
}

// waitForActiveRequests waits until the only worker has expectedCount requests beside the one to
// /counts.
func (s *server) waitForActiveRequests(expectedCount int) {
	s.t.Helper()
	expected := "Writing: " + strconv.Itoa(expectedCount+1) + " "
	waitUntil(s.t, "stub_status reports "+expected, func() bool {
		return strings.Contains(s.assertStatuses("/counts", 200).body, expected)
	})
}

func TestAStalledRedisDoesNotBlockTheWorker(t *testing.T) {
	// This is more than one batch of notifications.
	const requestCount = 100
	s := startServer(t, settings{
		rules: redisSection + hostSection + `
			[limit.api]
			rules = ['token-bucket 1/day burst 1000']
			[limit.local]
			rules = ['token-bucket 1/day']
			shared = false`,
		locations: apiLocation + adminLocation + `
			location /local { limitry_limit local; empty_gif; }
			location /counts { stub_status; }
			location /metrics { limitry_metrics; }`,
	})
	s.assertStatuses("/api", 200)

	resume := stallRedis(t)
	var pendingRequests []pendingRequest
	for range requestCount {
		pendingRequests = append(pendingRequests, s.startRequest(request{path: "/api"}))
	}
	adminQuery := request{path: "/limits?limit=api&key=alice"}
	pendingRequests = append(pendingRequests, s.startRequest(adminQuery))
	abortedCheck, abortedAdminQuery := s.startRequest(request{path: "/api?aborted"}), s.startRequest(adminQuery)
	s.waitForActiveRequests(len(pendingRequests) + 2)
	s.assertStatuses("/local", 200, 429)
	s.assertStatuses("/metrics", 200)
	abortedCheck.abort()
	abortedAdminQuery.abort()
	s.waitForLog("access.log", "/api?aborted 499 cancelled")
	for _, pending := range pendingRequests {
		assertEqual(t, "the number of responses during the stall", len(pending.result), 0)
	}

	resume()
	for _, pending := range pendingRequests {
		pending.assertStatus(t, 200)
	}
	s.waitForActiveRequests(0)
	assertContains(t, s.assertStatuses("/metrics", 200).body, "limitry_fallback_decisions_total 0\n")
}

func TestAGracefulShutdownWaitsForRedis(t *testing.T) {
	for name, path := range map[string]string{"a check": "/api", "an admin query": "/limits?limit=api&key=alice"} {
		t.Run(name, func(t *testing.T) {
			s := startServer(t, settings{
				rules:     redisSection + "[limit.api]\nrules = ['token-bucket 1/day burst 2']",
				locations: apiLocation + adminLocation + "location /counts { stub_status; }",
			})
			s.assertStatuses("/api", 200)
			resume := stallRedis(t)
			pending := s.startRequest(request{path: path})
			s.waitForActiveRequests(1)
			requireNoError(t, syscall.Kill(s.masterPID, syscall.SIGQUIT))
			s.waitForLog("error.log", "gracefully shutting down")
			time.Sleep(100 * time.Millisecond)
			resume()
			pending.assertStatus(t, 200)
			s.stop(syscall.SIGQUIT)
		})
	}
}

func TestTheFallbackDecidesAtTheDeadline(t *testing.T) {
	s := startServer(t, settings{
		rules: strings.Replace(redisSection, "50s", "200ms", 1) + `
			fallback = 'refuse'
			[limit.api]
			rules = ['token-bucket 1000/s']`,
		locations: apiLocation,
	})
	s.waitForStatus("/api", 200)
	resume := stallRedis(t)
	s.assertStatuses("/api?stalled", 429)
	s.waitForLog("access.log", "/api?stalled 429 refused api unavailable")
	// One of the library's threads logs the outage.
	s.waitForLog("error.log", "limitry: Redis")
	resume()
	s.waitForStatus("/api", 200)
}

func TestNginxStartsAndReloadsWithoutRedis(t *testing.T) {
	resume := stallRedis(t)
	s := startServer(t, settings{
		rules:     createBurstRules(strings.Replace(redisSection, "50s", "200ms", 1), 30),
		locations: apiLocation,
	})
	// A node that Redis has never counted admits a tenth of the limit.
	s.assertStatuses("/api", 200, 200, 200, 429)
	s.beginReload()
	s.assertStatuses("/api", 200, 200, 200, 429)
	resume()
	s.waitForStatus("/api", 200)
}

func TestTwoServersShareALimit(t *testing.T) {
	t.Parallel()
	first := startServer(t, settings{
		rules:       redisSection + "[limit.api]\nrules = ['sliding-window 50/day']",
		locations:   apiLocation,
		workerCount: 2,
	})
	second := startServer(t, settings{rules: first.readFile("rules.toml"), locations: apiLocation, workerCount: 2})
	assertEqual(t, "the first server's admitted count", sumCounts(first.countAdmissions("/api", 30)), 30)
	assertEqual(t, "the second server's admitted count", sumCounts(second.countAdmissions("/api", 60)), 20)
}
