package httplimit_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"limitry"
	"limitry/httplimit"
)

const peer = "192.0.2.1:1"

func getUserKey(r *http.Request) (limitry.Key, bool) {
	return limitry.Text(r.Header.Get("User")), r.Header.Get("User") != ""
}

func loadRedisRegistry(t *testing.T, prefix, rules string) *limitry.Registry {
	t.Helper()
	registry, err := limitry.NewRegistry(fmt.Appendf(nil, "redis = { url = %q, prefix = %q, deadline = '10s' }\n%s", os.Getenv("REDIS_URL"), prefix, rules))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { registry.Close() })
	return registry
}

func TestAnInnerRefusalRefundsTheOuterLimit(t *testing.T) {
	for _, rules := range []string{"'gcra 3/h'", "'sliding-window 3/h'", "['fixed-window 3/h', 'gcra 9/day']", "['gcra 3/h', 'in-flight 1']"} {
		registry, clock := loadRegistry(t, "limit.in.rules = 'gcra 1/300ms'\nlimit.out.rules = "+rules)
		// TimeoutHandler hides the ResponseWriter, and has its own header map.
		between := http.TimeoutHandler(httplimit.Middleware(registry.Limit("in"))(okHandler), time.Minute, "")
		handler := httplimit.Middleware(registry.Limit("out"))(between)
		for round := range 3 {
			expectEqual(t, sendRequest(handler, peer)[:3], "200")
			for i := 0; i < 5 && round < 2; i++ {
				expectEqual(t, sendRequest(handler, peer), "429 1 0 1 1 no-store")
			}
			clock.Advance(time.Second)
		}
		expectEqual(t, sendRequest(handler, peer)[:7], "429 3 0")
	}
}

func TestAnInnerRefusalKeepsItsOwnHeaders(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.tokens.rules = 'gcra 100/h'\nlimit.calls.rules = 'gcra 5/h'")
	cost := httplimit.WithCost(func(*http.Request) uint64 { return 60 })
	handler := httplimit.Middleware(registry.Limit("calls"))(httplimit.Middleware(registry.Limit("tokens"), cost)(okHandler))
	expectEqual(t, sendRequest(handler, peer)[:7], "200 5 4")
	expectEqual(t, sendRequest(handler, peer)[:10], "429 100 40")
}

func TestARequestWhoseHeadersWereSentIsNotRefunded(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.in.rules = 'gcra 0/h'\nlimit.out.rules = 'gcra 1/h'")
	handler := httplimit.Middleware(registry.Limit("out"))(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusOK)
		httplimit.Middleware(registry.Limit("in"))(okHandler).ServeHTTP(w, r)
	}))
	expectEqual(t, sendRequest(handler, peer)[:3]+sendRequest(handler, peer)[:3], "200429")
}

func TestSharedLimitsAreRefunded(t *testing.T) {
	registry := loadRedisRegistry(t, fmt.Sprint(time.Now().UnixNano()), "limit.in.rules = 'gcra 1/day'\nlimit.out.rules = ['gcra 3/day', 'in-flight 1']")
	outer, inner := registry.Limit("out"), registry.Limit("in")
	for client, handler := range map[string]http.Handler{
		"192.0.2.1": httplimit.Middleware(outer)(httplimit.Middleware(inner)(okHandler)),
		"192.0.2.2": httplimit.Middleware(outer, httplimit.And(inner))(okHandler),
	} {
		for _, status := range []string{"200", "429", "429", "429"} {
			expectEqual(t, sendRequest(handler, client)[:7], status+" 1 0")
		}
		decision, _ := outer.Peek(t.Context(), limitry.Address(netip.MustParseAddr(client)))
		expectEqual(t, fmt.Sprint(decision.Verdict(), decision.Remaining()), "allow 2")
	}
}

func TestOneSetOfHeadersIsSentAndItIsTheTighter(t *testing.T) {
	for remaining, expected := range map[string]string{"2": "[50] [2] []", "49": "[10] [9] [360]", "many": "[10] [9] [360]"} {
		own := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusEarlyHints)
			w.Header()["X-RateLimit-Limit"], w.Header()["X-RateLimit-Remaining"] = []string{"50"}, []string{remaining}
			w.(http.Flusher).Flush()
		})
		upstream := httptest.NewServer(own)
		defer upstream.Close()
		target, _ := url.Parse(upstream.URL)
		for _, handler := range []http.Handler{own, httputil.NewSingleHostReverseProxy(target)} {
			registry, _ := loadRegistry(t, "limit.a.rules = 'gcra 10/h'")
			server := httptest.NewServer(httplimit.Middleware(registry.Limit("a"))(handler))
			response, err := http.Get(server.URL)
			if err != nil {
				t.Fatal(err)
			}
			values := func(name string) []string { return response.Header.Values("X-RateLimit-" + name) }
			expectEqual(t, fmt.Sprint(values("Limit"), values("Remaining"), values("Reset")), expected)
			response.Body.Close()
			server.Close()
		}
	}
}

func TestAHandlerCanHijackItsConnection(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.a.rules = 'gcra 10/h'")
	server := httptest.NewServer(httplimit.Middleware(registry.Limit("a"))(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if err := http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Minute)); err != nil {
			t.Error(err)
		}
		connection, _, _ := w.(http.Hijacker).Hijack()
		io.WriteString(connection, "HTTP/1.0 202 Mine\r\n\r\n")
		connection.Close()
	})))
	defer server.Close()
	if response, err := http.Get(server.URL); err != nil || response.Status != "202 Mine" {
		t.Error(response, err)
	}
}

func TestSeveralLimitsCostsSkipsAndTheUsersOwnRefusal(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.site.rules = 'gcra 6/60s'\nlimit.user.rules = ['gcra 9/day', 'gcra 1/min']")
	site, users := registry.Limit("site"), registry.Limit("user")
	refuse := func(w http.ResponseWriter, _ *http.Request, refusal limitry.Decision) {
		w.WriteHeader(400 + 10*refusal.RefusedBy() + refusal.RefusingRule())
	}
	handler := httplimit.Middleware(registry.Limit("absent"), httplimit.WithRefusalFunc(refuse),
		httplimit.WithSkip(func(r *http.Request) bool { return r.Header.Get("Odd") == "" }),
		httplimit.And(site, httplimit.WithCost(func(*http.Request) uint64 { return 2 })),
		httplimit.And(users, httplimit.WithKey(getUserKey)))(okHandler)
	for _, row := range [][2]string{
		{"alice", "200 1 0 60"}, {"alice", "421 1 0 60 60 no-store"}, {"bob", "200 1 0 60"},
		{"carol", "200 6 0 60"}, {"dave", "410 6 0 20 20 no-store"},
	} {
		expectEqual(t, sendRequest(handler, peer, "User", row[0]), row[1])
	}
	expectEqual(t, sendRequest(handler, peer, "Odd", "1"), "500")
	expectEqual(t, sendRequest(handler, "@"), "500")
	if decision, _ := users.Peek(t.Context(), limitry.Text("dave")); !decision.Allowed() {
		t.Error("a refused request consumed tokens")
	}
}

func TestPreflightsAreSkipped(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.api.rules = 'gcra 2/min'\nlimit.site.rules = 'gcra 9/min'")
	isPreflight := httplimit.WithSkip(func(r *http.Request) bool { return r.Method == http.MethodOptions })
	limited := httplimit.Middleware(registry.Limit("api"), httplimit.WithKey(getUserKey), isPreflight,
		httplimit.And(registry.Limit("site"), isPreflight))
	var actual []int
	for method := range strings.FieldsSeq("OPTIONS GET OPTIONS GET OPTIONS GET") {
		response := httptest.NewRecorder()
		limited(okHandler).ServeHTTP(response, httptest.NewRequest(method, "/", nil))
		actual = append(actual, response.Code)
	}
	expectEqual(t, fmt.Sprint(actual), "[200 200 200 200 200 429]")
}

func TestTheFileNamesTheClientHeader(t *testing.T) {
	const rules = "limit.a.rules = 'gcra 1/h'\n"
	registry, _ := loadRegistry(t, rules)
	handler := httplimit.Middleware(registry.Limit("a"))(okHandler)
	for i, row := range [][3]string{{"", "X-Forwarded-For", "%s"}, {"forwarded", "Forwarded", "for=%s;proto=https"}, {"X-REAL-IP", "X-Real-Ip", "%s"}} {
		setting := "http.trusted_proxies = '192.0.2.1'\n"
		if row[0] != "" {
			setting += fmt.Sprintf("http.client_header = %q", row[0])
		}
		if err := registry.Reload([]byte(rules + setting)); err != nil {
			t.Fatal(err)
		}
		client := fmt.Sprint("198.51.100.", i)
		expectEqual(t, sendRequest(handler, peer, row[1], fmt.Sprintf(row[2], client))[:3], "200")
		expectEqual(t, sendRequest(handler, client)[:3], "429")
	}
}

func TestADenialHasTheHeadersOfTheLimitThatDenied(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.calls.rules = 'token-bucket 60/day'\nlimit.tokens.rules = 'token-bucket 100000/day'")
	cost := uint64(50_000)
	tokens := httplimit.And(registry.Limit("tokens"), httplimit.WithCost(func(*http.Request) uint64 { return cost }))
	handler := httplimit.Middleware(registry.Limit("calls"), tokens)(okHandler)
	expectEqual(t, sendRequest(handler, peer)[:3], "200")
	cost = 60_000
	expectEqual(t, sendRequest(handler, peer), "429 100000 50000 8640 8640 no-store")

	// No wait admits a cost above the burst.
	cost = 100_001
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
	if lines := response.Header().Values("Retry-After"); response.Code != http.StatusTooManyRequests || lines != nil {
		t.Errorf("status %d with Retry-After %q, expected 429 with none", response.Code, lines)
	}
}

func TestARequestDoesNotQueueBehindItsOwnToken(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.first.rules = 'token-bucket 60/day'\nlimit.second.rules = ['leaky-bucket 2/s queue 4', 'in-flight 5']")
	handler := httplimit.Middleware(registry.Limit("first"), httplimit.And(registry.Limit("second")))(okHandler)
	// The manual clock never advances, so any delay would last until the timeout.
	expectEqual(t, sendRequest(http.TimeoutHandler(handler, 5*time.Second, ""), peer)[:3], "200")
}
