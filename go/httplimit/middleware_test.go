package httplimit_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"time"

	"limitry"
	"limitry/httplimit"
)

var okHandler = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})

func loadRegistry(t *testing.T, rules string) (*limitry.Registry, *limitry.ManualClock) {
	t.Helper()
	clock := limitry.NewManualClock()
	registry, err := limitry.NewRegistry([]byte(rules), limitry.WithClock(clock))
	if err != nil {
		t.Fatal(err)
	}
	return registry, clock
}

// sendRequest sends a request from peer to handler, and returns the status and the values of the
// rate-limit headers. headers has alternating names and values.
func sendRequest(handler http.Handler, peer string, headers ...string) string {
	request, response := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
	request.RemoteAddr = peer
	if peer == "@" {
		request = request.WithContext(context.WithValue(request.Context(), http.LocalAddrContextKey, &net.UnixAddr{}))
	}
	for i := 0; i < len(headers); i += 2 {
		request.Header.Add(headers[i], headers[i+1])
	}
	handler.ServeHTTP(response, request)
	words := []string{fmt.Sprint(response.Code)}
	for _, name := range []string{"X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset", "Retry-After", "Cache-Control"} {
		words = append(words, response.Header().Values(name)...)
	}
	return strings.Join(words, " ")
}

func expectEqual(t *testing.T, actual, expected string) {
	t.Helper()
	if actual != expected {
		t.Errorf("got %q, expected %q", actual, expected)
	}
}

func TestKeysAndHeaders(t *testing.T) {
	const forwarded = "X-Forwarded-For"
	registry, _ := loadRegistry(t, "limit.a.rules = 'token-bucket 2/20s'\nhttp.trusted_proxies = ['10.0.0.0/8', 'unix']")
	handler := httplimit.Middleware(registry.Limit("a"), httplimit.WithKey(func(r *http.Request) (limitry.Key, bool) {
		return limitry.Text(r.Header.Get("User")), r.Header.Get("User") != ""
	}))(okHandler)
	expectEqual(t, sendRequest(handler, "192.0.2.1:1", forwarded, "198.51.100.1"), "200 2 1 10")
	expectEqual(t, sendRequest(handler, "[::ffff:192.0.2.1]:2", forwarded, "198.51.100.2"), "200 2 0 20")
	for _, peer := range []string{"192.0.2.1", "10.0.0.1:1", "@"} {
		expectEqual(t, sendRequest(handler, peer, forwarded, "198.51.100.3", forwarded, "192.0.2.1, 10.0.0.2"), "429 2 0 10 10 no-store")
	}
	expectEqual(t, sendRequest(handler, "192.0.2.1:1", "User", "192.0.2.1"), "200 2 1 10")
	expectEqual(t, sendRequest(handler, "[fe80::1%eth0]:1"), "200 2 1 10")
	expectEqual(t, sendRequest(handler, "[fe80::2]:1"), "200 2 0 20")
	expectEqual(t, sendRequest(handler, "@"), "500")
	expectEqual(t, sendRequest(handler, "unknown", forwarded, "198.51.100.4"), "500")

	teapot := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) })
	expectEqual(t, sendRequest(httplimit.Middleware(registry.Limit("a"), httplimit.WithRefusal(teapot))(okHandler), "192.0.2.1:1"), "418 2 0 10 10 no-store")
	expectEqual(t, sendRequest(httplimit.Middleware(registry.Limit("absent"))(okHandler), "192.0.2.1:1"), "500")
	registry.Close()
	expectEqual(t, sendRequest(handler, "192.0.2.9:1"), "503")
	expectEqual(t, sendRequest(handler, "10.0.0.1:1", forwarded, "192.0.2.9"), "503")
}

func TestHeadersShowTheLimitWithFewerTokensRemaining(t *testing.T) {
	registry, _ := loadRegistry(t, "limit.tight.rules = 'gcra 1/h'\nlimit.loose.rules = 'gcra 9/h'")
	tight, loose := httplimit.Middleware(registry.Limit("tight")), httplimit.Middleware(registry.Limit("loose"))
	for peer, handler := range map[string]http.Handler{"192.0.2.1:1": tight(loose(okHandler)), "192.0.2.2:1": loose(tight(okHandler))} {
		expectEqual(t, sendRequest(handler, peer), "200 1 0 3600")
		expectEqual(t, sendRequest(handler, peer), "429 1 0 3600 3600 no-store")
	}
}

func TestADelayIsEnforcedAndCancelledOnDisconnect(t *testing.T) {
	registry, clock := loadRegistry(t, "limit.a.rules = 'leaky-bucket 1/s queue 2'")
	limit := registry.Limit("a")
	server := httptest.NewServer(httplimit.Middleware(limit)(okHandler))
	defer server.Close()
	startRequest := func(ctx context.Context) <-chan string {
		status := make(chan string, 1)
		go func() {
			request, _ := http.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil)
			if response, err := server.Client().Do(request); err == nil {
				response.Body.Close()
				status <- response.Status
			}
		}()
		return status
	}
	waitUntilRemaining := func(remaining uint64) {
		t.Helper()
		for start := time.Now(); time.Since(start) < 20*time.Second; time.Sleep(time.Millisecond) {
			if decision, _ := limit.Peek(t.Context(), limitry.Address(netip.MustParseAddr("127.0.0.1"))); decision.Remaining() == remaining {
				return
			}
		}
		t.Fatalf("the remaining tokens did not reach %d in 20 s", remaining)
	}
	expectEqual(t, <-startRequest(t.Context()), "200 OK")
	ctx, cancel := context.WithCancel(t.Context())
	startRequest(ctx)
	waitUntilRemaining(0)
	cancel()
	waitUntilRemaining(1)
	pendingStatus := startRequest(t.Context())
	waitUntilRemaining(0)
	time.Sleep(50 * time.Millisecond)
	if len(pendingStatus) > 0 {
		t.Fatal("the request was served before its delay ended")
	}
	clock.Advance(time.Second)
	expectEqual(t, <-pendingStatus, "200 OK")
}
