package nginx

import "testing"

func TestMetricsAndAdmin(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules: hostSection + "[limit.api]\nrules = ['token-bucket 1/day burst 2']",
		locations: adminLocation + `
			location /api { limitry_limit api key=$arg_user; empty_gif; }
			location = /metrics { limitry_metrics; }
			location = /private { deny all; limitry_admin; }`,
	})
	s.assertStatuses("/api?user=alice", 200, 200, 429)

	metrics := s.assertStatuses("/metrics", 200)
	assertHeaders(t, metrics, map[string]string{"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
	assertContains(t, metrics.body, `limit="api",outcome="allowed"} 2`+"\n", `limit="api",outcome="refused"} 1`+"\n")

	overview := s.assertStatuses("/limits", 200)
	assertHeaders(t, overview, map[string]string{
		"Content-Type": "application/json", "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff",
	})
	assertContains(t, overview.body, `"place":"host"`, `"key":"alice"`)
	assertContains(t, s.assertStatuses("/limits?limit=api&key=alice", 200).body, `"used":2`)
	assertContains(t, s.assertStatuses("/limits?limit=apo", 404).body, `"error"`)
	assertContains(t, s.assertStatuses("/limits?colour=red", 400).body, "unknown parameter")
	s.assertStatuses("/limits?limit=api&key=\xff", 400)
	s.assertStatuses("/private", 403)

	for _, path := range []string{"/metrics", "/limits"} {
		s.assertResponse(request{path: path, method: "HEAD"}, 200)
		s.assertResponse(request{path: path, body: "ignored"}, 200)
		assertHeaders(t, s.assertResponse(request{path: path, method: "POST"}, 405), map[string]string{"Allow": "GET, HEAD"})
	}
}

func TestMetricsCoverEveryWorkerAndSurviveAReload(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:       createBurstRules(hostSection, 150),
		locations:   apiLocation + adminLocation + "location = /metrics { limitry_metrics; }",
		workerCount: 4,
	})
	assertEqual(t, "the number of workers that responded", len(s.countAdmissions("/api", 400)), 4)
	s.reload()
	assertContains(t, s.assertStatuses("/metrics", 200).body, `outcome="allowed"} 150`+"\n", `outcome="refused"} 250`+"\n")
	assertContains(t, s.assertStatuses("/limits", 200).body, `"key":"127.0.0.1"`)
}
