package httplimit_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"limitry"
	"limitry/httplimit"
)

func loadVendorRules(t *testing.T, rules string) *limitry.Registry {
	t.Helper()
	registry, err := limitry.NewRegistry([]byte(rules))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { registry.Close() })
	return registry
}

// startVendor returns the URL of a server that responds with status after latency.
func startVendor(t *testing.T, status int, latency time.Duration) string {
	vendor := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-time.After(latency):
		case <-r.Context().Done():
		}
		w.WriteHeader(status)
	}))
	t.Cleanup(vendor.Close)
	return vendor.URL
}

func expectResponse(t *testing.T, client *http.Client, url, expected string) {
	t.Helper()
	if actual, err := fetchURL(t.Context(), client, url); actual != expected || err != nil {
		t.Errorf("the response is %q with error %v, expected %q", actual, err, expected)
	}
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

func TestTheVendorRecipeServesEveryCall(t *testing.T) {
	t.Parallel()
	// The timeout is the only setting that differs from the recipe, for a busy machine.
	client := newVendorClient(loadVendorRules(t, "limit.vendor.rules = ['leaky-bucket 100/s']\nguard.vendor.timeout = '30s'"))
	url := startVendor(t, http.StatusOK, 150*time.Millisecond)
	var calls sync.WaitGroup
	for range 200 {
		calls.Go(func() { expectResponse(t, client, url, "200 0") })
	}
	calls.Wait()
}

func TestEachHostHasItsOwnBreaker(t *testing.T) {
	client := newVendorClient(loadVendorRules(t, "limit.vendor.rules = []\nguard.vendor = { open_time = '1h', timeout = '30s' }"))
	failingURL, healthyURL := startVendor(t, http.StatusServiceUnavailable, 0), startVendor(t, http.StatusOK, 0)
	for range 20 {
		expectResponse(t, client, failingURL, "503 0")
	}
	if _, err := fetchURL(t.Context(), client, failingURL); !errors.Is(err, limitry.ErrOpen) {
		t.Errorf("the error is %v, expected ErrOpen", err)
	}
	expectResponse(t, client, healthyURL, "200 0")
}

func TestWaitersAreServedInOrderAndHoldNoThread(t *testing.T) {
	for _, rules := range []string{
		"limit.vendor.rules = 'in-flight 1'\nguard.vendor = { max_concurrent = 999, timeout = '1h' }",
		"limit.vendor.rules = []\nguard.vendor = { max_concurrent = 1, timeout = '1h' }",
	} {
		registry := loadVendorRules(t, rules)
		var order, expectedOrder []string
		mayRespond := make(chan struct{})
		transport := httplimit.Transport(registry.Limit("vendor"), registry.Guard("vendor"), roundTripFunc(func(r *http.Request) (*http.Response, error) {
			<-mayRespond
			order = append(order, r.URL.Path)
			return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
		}))
		threadCount := pprof.Lookup("threadcreate").Count()
		var calls sync.WaitGroup
		for index := range 100 {
			expectedOrder = append(expectedOrder, fmt.Sprint("/", index))
			ctx := &signallingContext{Context: t.Context(), isWaiting: make(chan struct{})}
			request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://vendor"+expectedOrder[index], nil)
			calls.Go(func() {
				defer ctx.Done()
				if _, err := transport.RoundTrip(request); err != nil {
					t.Error(err)
				}
			})
			<-ctx.isWaiting
		}
		if newThreadCount := pprof.Lookup("threadcreate").Count() - threadCount; newThreadCount > 50 {
			t.Errorf("100 waiters started %d threads", newThreadCount)
		}
		close(mayRespond)
		calls.Wait()
		if !slices.Equal(order, expectedOrder) {
			t.Errorf("under %q, the order is %s", rules, strings.Join(order, " "))
		}
	}
}

// A signallingContext closes isWaiting at the first call of Done, which a request makes once it is
// queued or sent.
type signallingContext struct {
	context.Context
	isWaiting chan struct{}
	once      sync.Once
}

func (c *signallingContext) Done() <-chan struct{} {
	c.once.Do(func() { close(c.isWaiting) })
	return c.Context.Done()
}

func TestCallsThatCannotSucceedFailImmediately(t *testing.T) {
	for status, expected := range map[int]error{http.StatusOK: limitry.ErrDeadline, http.StatusBadGateway: limitry.ErrOpen} {
		client := newVendorClient(loadVendorRules(t, "limit.vendor.rules = 'gcra 1/30s'\nguard.vendor = { min_calls = 1, open_time = '1h', timeout = '30s' }"))
		url := startVendor(t, status, 0)
		expectResponse(t, client, url, fmt.Sprint(status, 0))
		timeout := map[error]time.Duration{limitry.ErrDeadline: 20 * time.Second, limitry.ErrOpen: time.Minute}[expected]
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		start := time.Now()
		if _, err := fetchURL(ctx, client, url); !errors.Is(err, expected) || time.Since(start) > 8*time.Second {
			t.Errorf("the error is %v after %v, expected %v at once", err, time.Since(start), expected)
		}
	}
}

func TestAGuardsTimeoutIsANetworkTimeout(t *testing.T) {
	client := newVendorClient(loadVendorRules(t, "limit.vendor.rules = []\nguard.vendor.timeout = '10ms'"))
	_, err := fetchURL(t.Context(), client, startVendor(t, http.StatusOK, time.Minute))
	if netErr, isNetErr := errors.AsType[net.Error](err); !isNetErr || !netErr.Timeout() || !os.IsTimeout(err) {
		t.Errorf("%v is not a timeout", err)
	}
}

func TestANilLimitOrGuardIsSkipped(t *testing.T) {
	registry := loadVendorRules(t, "limit.vendor.rules = ['gcra 9/day', 'in-flight 1']\nguard.vendor.timeout = '30s'")
	limit, guard, url := registry.Limit("vendor"), registry.Guard("vendor"), startVendor(t, http.StatusOK, 0)
	for _, transport := range []http.RoundTripper{
		httplimit.Transport(nil, guard, nil), httplimit.Transport(limit, nil, nil), httplimit.Transport(nil, nil, nil),
	} {
		expectResponse(t, &http.Client{Transport: transport}, url, "200 0")
	}
	decision, _ := limit.Peek(t.Context(), limitry.Text("127.0.0.1"))
	if successCount := guard.Snapshot().Counts[limitry.Success]; !decision.Allowed() || decision.Remaining() != 8 || successCount != 1 {
		t.Errorf("%d tokens remain after %d guarded calls, expected 8 after 1", decision.Remaining(), successCount)
	}
	unknown := &http.Client{Transport: httplimit.Transport(registry.Limit("absent"), guard, nil)}
	if _, err := fetchURL(t.Context(), unknown, url); !errors.Is(err, limitry.ErrUnknownLimit) {
		t.Errorf("the error is %v, expected ErrUnknownLimit", err)
	}
}
