package httplimit_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"limitry"
	"limitry/httplimit"
)

const gatewayRules = `
limit.requests.rules = ["fixed-window 10/10years", "in-flight 1"]
limit.input = { rules = "fixed-window 1000/10years", header_suffix = "Input" }
limit.output = { rules = "token-bucket 500/500days", header_suffix = "Output" }
`

var withFixedKey = httplimit.WithKey(func(*http.Request) (limitry.Key, bool) { return limitry.Text("acme"), true })

func createGatewayMiddleware(registry *limitry.Registry) func(http.Handler) http.Handler {
	return httplimit.Middleware(registry.Limit("requests"), withFixedKey,
		httplimit.And(registry.Limit("input"), withFixedKey, withFixedCost(100)),
		httplimit.And(registry.Limit("output"), withFixedKey, withFixedCost(200)))
}

// formatUsed returns what the key has used under each rule of each of limits.
func formatUsed(limits ...*limitry.Limit) string {
	var counts []uint64
	for _, limit := range limits {
		usage, _ := limit.Usage(context.Background(), limitry.Text("acme"))
		for _, rule := range usage {
			counts = append(counts, rule.Used)
		}
	}
	return fmt.Sprint(counts)
}

// listHeaders sends a request, and returns the sorted response headers whose names contain one of
// words.
func listHeaders(handler http.Handler, words ...string) string {
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
	var lines []string
	for name, values := range response.Result().Header {
		if slices.ContainsFunc(words, func(word string) bool { return strings.Contains(name, word) }) {
			lines = append(lines, name+": "+strings.Join(values, ", "))
		}
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

func TestAHandlerSettlesEachLimitDuringAndAfterItsRequest(t *testing.T) {
	local, _ := loadRegistry(t, gatewayRules)
	for _, registry := range []*limitry.Registry{local, loadRedisRegistry(t, t.Name(), gatewayRules)} {
		requests, input, output := registry.Limit("requests"), registry.Limit("input"), registry.Limit("output")
		var requestContext context.Context
		handler := createGatewayMiddleware(registry)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			requestContext = r.Context()
			expectEqual(t, formatUsed(requests, input, output), "[1 1 100 200]")
		}))
		sendRequest(handler, peer)
		admission := httplimit.AdmissionFromContext(requestContext)
		admission.Settle(input, 130)
		if usage, err := admission.SettleWithUsage(t.Context(), output, 40); err != nil || usage[0].Used != 40 {
			t.Errorf("the usage is %v (%v), expected 40 used", usage, err)
		}
		admission.Settle(input, 0)
		expectEqual(t, formatUsed(requests, input, output), "[1 0 130 40]")

		sendRequest(createGatewayMiddleware(registry)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			httplimit.AdmissionFromContext(r.Context()).Settle(output, 5)
		})), peer)
		expectEqual(t, formatUsed(requests, input, output), "[2 0 230 45]")
	}
	httplimit.AdmissionFromContext(t.Context()).Settle(local.Limit("input"), 1)
}

func TestNestedMiddlewareIsSettledAfterTheHandler(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.a.rules = ['gcra 10/day', 'in-flight 1']\nlimit.b.rules = 'gcra 100/day'")
	outer, inner := registry.Limit("a"), registry.Limit("b")
	var admission httplimit.Admission
	handler := httplimit.Middleware(outer, withFixedKey)(httplimit.Middleware(inner, withFixedKey)(
		http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { admission = httplimit.AdmissionFromContext(r.Context()) })))
	sendRequest(handler, peer)
	admission.Settle(outer, 0)
	admission.Settle(inner, 7)
	expectEqual(t, formatUsed(outer, inner), "[0 0 7]")
}

func TestAnInnerEstimateThatIsMergedIntoTheOuterChargeIsSettledLater(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.a.rules = 'gcra 10000/day'")
	limit := registry.Limit("a")
	var requestContext context.Context
	inner := httplimit.Middleware(limit, withFixedKey, withFixedCost(100))
	sendRequest(httplimit.Middleware(limit, withFixedKey)(inner(
		http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { requestContext = r.Context() }))), peer)
	httplimit.AdmissionFromContext(requestContext).Settle(limit, 5000)
	expectEqual(t, formatUsed(limit), "[5000]")
}

func TestARequestIsChargedAndSettledUnderItsOwnRules(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.a.rules = 'fixed-window 1000/day'")
	limit := registry.Limit("a")
	withRules := httplimit.WithRules(func(r *http.Request) limitry.Rule { return limitry.Rule(r.Header.Get("Rules")) })
	middleware := httplimit.Middleware(limit, withFixedKey, withRules, withFixedCost(100))
	handler := middleware(middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		httplimit.AdmissionFromContext(r.Context()).Settle(limit, 170)
	})))
	const rules = "fixed-window 150/month anchor 2026-08-15 debt expires"
	expectEqual(t, sendRequest(handler, peer, "Rules", rules), "200 150 50 1209600")
	expectEqual(t, sendRequest(handler, peer, "Rules", rules), "429 150 0 1209600 1209600 no-store")
	expectEqual(t, sendRequest(handler, peer, "Rules", "gcra 5/fortnite"), "500")
	expectEqual(t, sendRequest(handler, peer), "200 1000 900 86400")
	customer, _ := limit.WithRules(rules)
	expectEqual(t, formatUsed(customer, limit), "[170 170]")
}

func TestNestedCustomRulesAreChargedAndReportedOnce(t *testing.T) {
	for innerRule, expected := range map[limitry.Rule]string{"fixed-window 5000/day": "550", "fixed-window 500/day": "50"} {
		registry, _ := loadRegistry(t, "limit.a = { rules = 'fixed-window 1/day', header_suffix = 'T' }")
		createMiddleware := func(rule limitry.Rule, cost uint64) func(http.Handler) http.Handler {
			withRules := httplimit.WithRules(func(*http.Request) limitry.Rule { return rule })
			return httplimit.Middleware(registry.Limit("a"), withFixedKey, withRules, withFixedCost(cost))
		}
		handler := createMiddleware("fixed-window 1000/day", 400)(createMiddleware(innerRule, 450)(okHandler))
		expectEqual(t, listHeaders(handler, "Remaining"), "X-Ratelimit-Remaining-T: "+expected)
		expectEqual(t, formatUsed(registry.Limit("a")), "[450]")
	}
}

func TestLimitsWithSuffixesAreReportedSideBySide(t *testing.T) {
	local, _ := loadRegistry(t, gatewayRules)
	for _, registry := range []*limitry.Registry{local, loadRedisRegistry(t, t.Name(), gatewayRules)} {
		// An upstream's header of the same name is replaced.
		handler := createGatewayMiddleware(registry)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Add("X-RateLimit-Remaining-Output", "77")
		}))
		expectEqual(t, listHeaders(handler, "Remaining"),
			"X-Ratelimit-Remaining-Input: 900\nX-Ratelimit-Remaining-Output: 300\nX-Ratelimit-Remaining: 9")
		sendRequest(handler, peer)
		expectEqual(t, listHeaders(handler, "Remaining", "Retry"), "Retry-After: 8640000\nX-Ratelimit-Remaining-Output: 100")
	}
}

func TestAReloadChangesTheHeaderFormat(t *testing.T) {
	const limits = "limit.a.rules = 'gcra 3/3min'\nlimit.b.rules = 'fixed-window 9/h'\n"
	registry, _ := loadRegistry(t, limits)
	handler := httplimit.Middleware(registry.Limit("a"), withFixedKey, httplimit.And(registry.Limit("b"), withFixedKey))(okHandler)
	for _, step := range [][2]string{
		{"x-ratelimit", "X-Ratelimit-Limit: 3\nX-Ratelimit-Remaining: 2\nX-Ratelimit-Reset: 60"},
		{"ietf", `Ratelimit-Policy: "a";q=3;w=180, "b";q=9;w=3600` + "\n" + `Ratelimit: "a";r=1;t=120, "b";r=7;t=3600`},
		{"none", ""},
		{"none", "Retry-After: 60"},
		{"ietf", `Ratelimit-Policy: "a";q=3;w=180` + "\n" + `Ratelimit: "a";r=0;t=60` + "\nRetry-After: 60"},
	} {
		if err := registry.Reload(fmt.Appendf(nil, "%shttp.headers = %q", limits, step[0])); err != nil {
			t.Fatal(err)
		}
		expectEqual(t, listHeaders(handler, "Ratelimit", "Retry"), step[1])
	}
}
