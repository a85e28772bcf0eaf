package nginx

import "testing"

const routingRules = hostSection + `
	[limit.site]
	rules = ['token-bucket 1/day burst 100']
	[limit.api]
	rules = ['token-bucket 1/day burst 3']`

// siteLocations puts the server under the limit "site", and exempts the admin handler.
const siteLocations = "limitry_limit site; location = /limits { limitry_limit off; limitry_admin; }\n"

func TestALevelInheritsOnlyIfItHasNoLimit(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules:     routingRules,
		locations: siteLocations + apiLocation + "location /page { empty_gif; }",
	})
	s.assertStatuses("/page", 200, 200)
	s.assertStatuses("/api", 200)
	assertEqual(t, "the usage of site", s.getUsage("site"), 2)
	assertEqual(t, "the usage of api", s.getUsage("api"), 1)
}

func TestAnInternalRedirectChargesOnlyNewLimits(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules: routingRules,
		locations: siteLocations + `
			location /inherited { try_files /absent /page; }
			location /page { empty_gif; }
			location /new { try_files /absent @application; }
			location @application { limitry_limit site; limitry_limit api; empty_gif; }
			location /costly { try_files /absent @costly; }
			location @costly { limitry_limit site cost=10; empty_gif; }`,
	})
	s.assertStatuses("/inherited", 200)
	assertEqual(t, "the usage of site", s.getUsage("site"), 1)
	admitted := s.assertStatuses("/new", 200)
	assertHeaders(t, admitted, map[string]string{"X-RateLimit-Limit": "3", "X-RateLimit-Remaining": "2"})
	assertEqual(t, "the usage of site", s.getUsage("site"), 2)
	s.assertStatuses("/new", 200, 200, 429)
	assertEqual(t, "the usage of site", s.getUsage("site"), 5)
	s.assertStatuses("/costly", 200)
	assertEqual(t, "the usage of site", s.getUsage("site"), 16)
}

func TestTheErrorPageOfADenialConsumesNothing(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules: routingRules,
		locations: siteLocations + `
			location /api { limitry_limit api cost=3; error_page 429 /denied.html; empty_gif; }
			location = /denied.html { internal; ssi on; }`,
	})
	s.writeFile("denied.html", `<!--# echo var="limitry_denied_by" --> <!--# echo var="limitry_reason" -->`)
	denial := s.assertStatuses("/api", 200, 429)
	assertEqual(t, "the body", denial.body, "api over_limit")
	assertHeaders(t, denial, map[string]string{"X-RateLimit-Limit": "3", "Cache-Control": "no-store"})
	assertEqual(t, "the usage of site", s.getUsage("site"), 0)
}

func TestSubrequestsAndReturnAreNotCharged(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules: routingRules,
		locations: siteLocations + `
			location /api { limitry_limit api; auth_request /authorize; empty_gif; }
			location /authorize { proxy_pass @UPSTREAM@; }`,
	})
	s.assertStatuses("/api", 200, 200, 200, 429)
	s.assertStatuses("/status", 200)
	assertEqual(t, "the usage of site", s.getUsage("site"), 0)
}
