package nginx

import (
	"strconv"
	"testing"
)

const headerLocations = `
	location /api { limitry_limit api; proxy_pass @UPSTREAM@; }
	location /both { limitry_limit api; limitry_limit tokens cost=10; proxy_pass @UPSTREAM@; }
	location /two-keys { limitry_limit tokens key=a; limitry_limit tokens key=b cost=5; empty_gif; }
	location /quiet { limitry_limit api; limitry_headers off; empty_gif; }`

const headerRules = `
	[limit.api]
	rules = ['token-bucket 1/h burst 3']
	[limit.tokens]
	rules = ['token-bucket 1/h burst 25']
	`

// assertSeconds fails unless the header called name is expectedSeconds, less the test's duration.
func assertSeconds(t *testing.T, result response, name string, expectedSeconds int) {
	t.Helper()
	seconds, err := strconv.Atoi(result.header.Get(name))
	if minimum := expectedSeconds - int(timeout.Seconds()); err != nil || seconds < minimum || seconds > expectedSeconds {
		t.Errorf("%s is %q, expected %d to %d", name, result.header.Values(name), minimum, expectedSeconds)
	}
}

func TestPlainHeaders(t *testing.T) {
	t.Parallel()
	for backend, section := range sharedBackends {
		for protocol, listenOptions := range protocols {
			t.Run(backend+" "+protocol, func(t *testing.T) {
				s := startServer(t, settings{rules: section + headerRules, locations: headerLocations, listenOptions: listenOptions})
				admitted := s.assertStatuses("/api", 200)
				assertHeaders(t, admitted, map[string]string{
					"X-RateLimit-Limit": "3", "X-RateLimit-Remaining": "2", "Retry-After": "", "Cache-Control": "",
				})
				assertSeconds(t, admitted, "X-RateLimit-Reset", 3600)
				assertHeaders(t, s.assertStatuses("/both", 200), map[string]string{"X-RateLimit-Limit": "3", "X-RateLimit-Remaining": "1"})
				assertHeaders(t, s.assertStatuses("/quiet", 200), map[string]string{"X-RateLimit-Limit": ""})

				denied := s.assertStatuses("/api", 429)
				assertHeaders(t, denied, map[string]string{"X-RateLimit-Limit": "3", "X-RateLimit-Remaining": "0", "Cache-Control": "no-store"})
				assertSeconds(t, denied, "Retry-After", 3600)
				denied = s.assertStatuses("/quiet", 429)
				assertHeaders(t, denied, map[string]string{"X-RateLimit-Limit": ""})
				assertSeconds(t, denied, "Retry-After", 3600)
			})
		}
	}
}

func TestTheTighterOfOwnAndUpstreamHeadersIsSent(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{rules: hostSection + headerRules, locations: headerLocations})
	looser := s.assertStatuses("/api?x-ratelimit-limit=90&x-ratelimit-remaining=80&x-ratelimit-reset=70", 200)
	assertHeaders(t, looser, map[string]string{"X-RateLimit-Limit": "3", "X-RateLimit-Remaining": "2"})
	assertSeconds(t, looser, "X-RateLimit-Reset", 3600)
	tighter := s.assertStatuses("/api?x-ratelimit-limit=90&x-ratelimit-remaining=0", 200)
	assertHeaders(t, tighter, map[string]string{"X-RateLimit-Limit": "90", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": ""})
}

func TestSuffixedHeaders(t *testing.T) {
	t.Parallel()
	for backend, section := range sharedBackends {
		t.Run(backend, func(t *testing.T) {
			s := startServer(t, settings{rules: section + headerRules + "header_suffix = 'Tokens'", locations: headerLocations})
			assertHeaders(t, s.assertStatuses("/both", 200, 200), map[string]string{
				"X-RateLimit-Limit": "3", "X-RateLimit-Remaining": "1",
				"X-RateLimit-Limit-Tokens": "25", "X-RateLimit-Remaining-Tokens": "5",
			})
			assertHeaders(t, s.assertStatuses("/both", 429), map[string]string{"X-RateLimit-Limit": "", "X-RateLimit-Limit-Tokens": "25"})
			assertHeaders(t, s.assertStatuses("/api", 200), map[string]string{"X-RateLimit-Remaining": "0", "X-RateLimit-Limit-Tokens": ""})
			assertHeaders(t, s.assertStatuses("/two-keys", 200), map[string]string{"X-RateLimit-Remaining-Tokens": "20"})
		})
	}
}

func TestIETFHeaders(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{rules: hostSection + headerRules + "[http]\nheaders = 'ietf'", locations: headerLocations})
	admitted := s.assertStatuses("/both", 200)
	assertHeaders(t, admitted, map[string]string{
		"RateLimit-Policy": `"api";q=3;w=10800|"tokens";q=25;w=90000`, "X-RateLimit-Limit": "",
	})
	assertContains(t, admitted.header.Get("RateLimit"), `"api";r=2;t=`)
	assertHeaders(t, s.assertStatuses("/two-keys", 200), map[string]string{"RateLimit-Policy": `"tokens";q=25;w=90000`})
}

func TestNoHeadersExceptRetryAfter(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{rules: hostSection + headerRules + "[http]\nheaders = 'none'", locations: headerLocations})
	assertHeaders(t, s.assertStatuses("/api", 200, 200, 200), map[string]string{"X-RateLimit-Limit": "", "RateLimit": ""})
	assertSeconds(t, s.assertStatuses("/api", 429), "Retry-After", 3600)
}
