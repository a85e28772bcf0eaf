package nginx

import (
	"net/http"
	"path/filepath"
	"testing"
)

const oneRequestRules = hostSection + "[limit.api]\nrules = ['token-bucket 1/day']\n"

func TestTheDefaultKeyIsAnAddress(t *testing.T) {
	t.Parallel()
	for _, parameter := range []string{"", "key=$binary_remote_addr", "key=$remote_addr", "key=$http_x_absent"} {
		t.Run(parameter, func(t *testing.T) {
			s := startServer(t, settings{
				rules:     oneRequestRules + "blocked = ['127.0.9.0/24']",
				locations: "location /api { limitry_limit api " + parameter + "; empty_gif; }",
			})
			s.assertStatuses("/api", 200, 429)
			s.assertResponse(request{path: "/api", header: http.Header{"X-Forwarded-For": {"192.0.2.1"}}}, 429)
			s.assertResponse(request{path: "/api", sourceAddress: "127.0.0.2"}, 200)
			s.assertResponse(request{path: "/api", sourceAddress: "127.0.9.9"}, 429)
		})
	}
}

func TestATrustedProxyForwardsTheAddress(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:     oneRequestRules + "[http]\ntrusted_proxies = ['127.0.0.1', '10.0.0.0/8']",
		locations: apiLocation,
	})
	for _, step := range []struct {
		sourceAddress  string
		forwardedFor   []string
		expectedStatus int
	}{
		{"127.0.0.1", []string{"192.0.2.1"}, 200},
		{"127.0.0.1", []string{"192.0.2.9", "192.0.2.1, 10.0.0.1", "10.0.0.2"}, 429},
		{"127.0.0.1", []string{"2001:db8::1"}, 200},
		{"127.0.0.1", []string{"2001:db8::2"}, 429},
		{"127.0.0.1", nil, 200},
		{"127.0.0.2", []string{"192.0.2.2"}, 200},
		{"127.0.0.2", []string{"192.0.2.3"}, 429},
	} {
		header := http.Header{"X-Forwarded-For": step.forwardedFor}
		s.assertResponse(request{path: "/api", header: header, sourceAddress: step.sourceAddress}, step.expectedStatus)
	}
}

func TestRealIPInALocationRunsFirst(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:     oneRequestRules,
		locations: "location /api { set_real_ip_from 127.0.0.1; limitry_limit api; empty_gif; }",
	})
	s.assertResponse(request{path: "/api", header: http.Header{"X-Real-IP": {"192.0.2.1"}}}, 200)
	s.assertResponse(request{path: "/api", header: http.Header{"X-Real-IP": {"2001:db8::1"}}}, 200)
	s.assertResponse(request{path: "/api", header: http.Header{"X-Real-IP": {"2001:db8::2"}}}, 429)
}

func TestARequestWithNoKeyAndNoAddressIsAnError(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:     oneRequestRules,
		locations: "listen unix:@DIRECTORY@/socket; location /api { limitry_limit api key=$arg_user; empty_gif; }",
	})
	socket := filepath.Join(s.directory, "socket")
	s.assertResponse(request{path: "/api?user=alice", unixSocket: socket}, 200)
	s.assertResponse(request{path: "/api", unixSocket: socket}, 500)
	s.waitForLog("error.log", "the request has neither a key nor an IP address")
}

func TestAKeyMayCombineVariablesAndCaptures(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules: oneRequestRules + "exempt = ['acme:monitor']",
		locations: `
			location /pair { limitry_limit api key=$arg_tenant:$arg_user; empty_gif; }
			location ~ ^/capture/(.+) { limitry_limit api key=$1; empty_gif; }`,
	})
	s.assertStatuses("/pair?tenant=acme&user=alice", 200, 429)
	s.assertStatuses("/pair?tenant=acme&user=bob", 200)
	s.assertStatuses("/pair?tenant=acme&user=monitor", 200, 200)
	s.assertStatuses("/capture/acme:bob", 429)
	s.assertStatuses("/capture/%ff%fe", 200, 429)
}

func TestPlanCostAndSkip(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules: hostSection + `
			[limit.api]
			rules = ['token-bucket 1/day burst 2']
			plans.pro = ['token-bucket 1/day burst 10']`,
		locations: `
			location /api { limitry_limit api key=$arg_user plan=$arg_plan cost=$arg_cost skip=$arg_skip; empty_gif; }
			location /fixed { limitry_limit api plan=pro cost=5; empty_gif; }`,
	})
	s.assertStatuses("/api?user=default", 200, 200, 429)
	s.assertStatuses("/api?user=default&skip=1", 200, 200)
	s.assertStatuses("/api?user=default&skip=0", 429)
	s.assertStatuses("/api?user=pro&plan=pro&cost=4", 200, 200, 429)
	s.assertStatuses("/api?user=pro&plan=pro", 200, 200, 429)
	s.assertStatuses("/api?user=unknown&plan=gold", 200, 200, 429)
	s.assertStatuses("/api?user=binary&plan=\xff", 200, 200, 429)
	s.assertStatuses("/fixed", 200, 200, 429)

	tooCostly := s.assertStatuses("/api?user=costly&cost=9223372036854775807", 429)
	assertHeaders(t, tooCostly, map[string]string{"Retry-After": ""})
	for _, cost := range []string{"-1", "1.5", "two", "9223372036854775808"} {
		s.assertStatuses("/api?user=costly&cost="+cost, 500)
	}
	s.waitForLog("error.log", "the value of cost=$arg_cost is not a whole number")
	s.assertStatuses("/api?user=costly", 200, 200, 429)
}
