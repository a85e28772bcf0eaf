package nginx

import (
	"maps"
	"syscall"
	"testing"
	"time"
)

const permitLocations = adminLocation + `
	location /direct { limitry_limit uploads; proxy_pass @UPSTREAM@; }
	location /two-limits { limitry_limit site; limitry_limit uploads; proxy_pass @UPSTREAM@; }
	location /try-files { limitry_limit uploads; try_files /absent @unlimited; }
	location /error-page { limitry_limit uploads; log_not_found off; error_page 404 = @limited; }
	location /absent { limitry_limit uploads; log_not_found off; }
	location @unlimited { proxy_pass @UPSTREAM@; }
	location @limited { limitry_limit uploads; proxy_pass @UPSTREAM@; }`

func createPermitRules(section, rule string) string {
	return section + "[limit.site]\nrules = ['token-bucket 1000/s']\n[limit.uploads]\nrules = ['" + rule + "']"
}

func TestAPermitIsHeldUntilItsRequestEnds(t *testing.T) {
	t.Parallel()
	backends := maps.Clone(sharedBackends)
	backends["process"] = ""
	for backend, section := range backends {
		for protocol, listenOptions := range protocols {
			t.Run(backend+" "+protocol, func(t *testing.T) {
				workerCount := 3
				if backend == "process" {
					workerCount = 1
				}
				s := startServer(t, settings{
					rules:         createPermitRules(section, "in-flight 2"),
					locations:     permitLocations,
					listenOptions: listenOptions,
					workerCount:   workerCount,
				})
				for _, path := range []string{"/direct", "/two-limits", "/try-files", "/error-page"} {
					completed, release := s.holdRequest(path + "/hold")
					aborted, _ := s.holdRequest(path + "/hold")
					s.assertStatuses(path, 429)
					s.waitForLog("access.log", path+" 429 refused uploads in_flight")

					release()
					completed.assertStatus(t, 200)
					s.waitForUsage("uploads", 1)
					aborted.abort()
					s.waitForUsage("uploads", 0)
					s.waitForStatus("/absent", 404)
					s.waitForUsage("uploads", 0)
				}
			})
		}
	}
}

func TestAPermitIsRenewedUntilItsWorkerIsKilled(t *testing.T) {
	t.Parallel()
	const hold = 2 * time.Second
	for backend, section := range sharedBackends {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			s := startServer(t, settings{
				rules:          createPermitRules(section, "in-flight 1 hold "+hold.String()),
				locations:      permitLocations,
				isDaemon:       true,
				expectedAlerts: "exited on signal 9",
			})
			s.holdRequest("/direct/hold")
			time.Sleep(hold + hold/4)
			s.assertStatuses("/direct", 429)
			s.killWorkers()
			s.waitForStatus("/direct", 200)
		})
	}
}

func TestAFastShutdownReleasesPermits(t *testing.T) {
	t.Parallel()
	for backend, section := range sharedBackends {
		t.Run(backend, func(t *testing.T) {
			s := startServer(t, settings{rules: createPermitRules(section, "in-flight 1 hold 1h"), locations: permitLocations})
			s.holdRequest("/direct/hold")
			s.assertStatuses("/direct", 429)
			s.stop(syscall.SIGTERM)
			s.start()
			s.assertStatuses("/direct", 200)
		})
	}
}

func TestAPermitCountsAcrossAReload(t *testing.T) {
	t.Parallel()
	for backend, section := range sharedBackends {
		t.Run(backend, func(t *testing.T) {
			s := startServer(t, settings{rules: createPermitRules(section, "in-flight 1 hold 1h"), locations: permitLocations})
			held, release := s.holdRequest("/direct/hold")
			s.beginReload()
			s.assertStatuses("/direct", 429)
			release()
			held.assertStatus(t, 200)
			s.waitForStatus("/direct", 200)
		})
	}
}
