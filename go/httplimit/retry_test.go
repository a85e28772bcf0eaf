package httplimit_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"limitry"
	"limitry/httplimit"
)

// startScriptedVendor responds with each of statuses once, and then repeats the last. It echoes the
// request's body, and sends retryAfter with a 429.
func startScriptedVendor(t *testing.T, retryAfter string, statuses ...int) (url string, arrivals *atomic.Int64) {
	arrivals = new(atomic.Int64)
	vendor := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		status := statuses[min(int(arrivals.Add(1)), len(statuses))-1]
		body, _ := io.ReadAll(r.Body)
		if status == http.StatusTooManyRequests {
			w.Header().Set("Retry-After", retryAfter)
		}
		w.WriteHeader(status)
		w.Write(body)
	}))
	t.Cleanup(vendor.Close)
	return vendor.URL, arrivals
}

func sendWithBody(ctx context.Context, client *http.Client, method, url string, body io.Reader, headers ...string) string {
	request, _ := http.NewRequestWithContext(ctx, method, url, body)
	for _, name := range headers {
		request.Header.Set(name, "1")
	}
	response, err := client.Do(request)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	echo, _ := io.ReadAll(response.Body)
	return fmt.Sprint(response.StatusCode, " ", string(echo))
}

func createRetryingClient(t *testing.T, guardFields string, options ...httplimit.TransportOption) *http.Client {
	registry := loadVendorRules(t, "limit.vendor.rules = 'token-bucket 100000/s; in-flight 1'\nguard.vendor = { timeout = '20s', "+guardFields+" }")
	// With one connection and one permit, a retry would hang if the earlier response kept either.
	base := &http.Transport{MaxConnsPerHost: 1}
	return &http.Client{Transport: httplimit.Transport(registry.Limit("vendor"), registry.Guard("vendor"), base, options...)}
}

func TestRetryAfterPausesTheHostForEveryProcess(t *testing.T) {
	date := time.Now().Add(2 * time.Minute).UTC().Format(http.TimeFormat)
	for _, retryAfter := range []string{"120", date} {
		url, arrivals := startScriptedVendor(t, retryAfter, 429, 200)
		rules := fmt.Sprintf("host = { path = '%s/limits', max_keys = 1000 }\nlimit.vendor.rules = 'token-bucket 100/s'", t.TempDir())
		first, second := newVendorClient(loadVendorRules(t, rules)), newVendorClient(loadVendorRules(t, rules))
		expectResponse(t, first, url, "429 0")
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if _, err := fetchURL(ctx, second, url); !errors.Is(err, limitry.ErrDeadline) || arrivals.Load() != 1 {
			t.Error(err, arrivals.Load())
		}
	}
}

func TestARetryWaitsForRetryAfterAndResendsTheBody(t *testing.T) {
	url, _ := startScriptedVendor(t, "0.2", 502, 429, 200)
	start := time.Now()
	expectEqual(t, sendWithBody(t.Context(), createRetryingClient(t, "max_retries = 2"), http.MethodPut, url, strings.NewReader("body")), "200 body")
	if elapsed := time.Since(start); elapsed < 350*time.Millisecond {
		t.Errorf("the attempts took %v, expected at least 350 ms", elapsed)
	}
}

func TestOnlyWhatIsSafeAndInTimeIsRepeated(t *testing.T) {
	client := createRetryingClient(t, "max_retries = 1")
	hasty, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	for name, c := range map[string]struct {
		ctx      context.Context
		method   string
		body     io.Reader
		headers  []string
		status   int
		expected string
	}{
		"a GET":                {t.Context(), http.MethodGet, nil, nil, 503, "503  2"},
		"a client error":       {t.Context(), http.MethodGet, nil, nil, 404, "404  1"},
		"a POST":               {t.Context(), http.MethodPost, strings.NewReader("x"), nil, 503, "503 x 1"},
		"a POST with a key":    {t.Context(), http.MethodPost, strings.NewReader("x"), []string{"Idempotency-Key"}, 503, "503 x 2"},
		"a stream":             {t.Context(), http.MethodPut, io.MultiReader(strings.NewReader("x")), nil, 503, "503 x 1"},
		"a pause past its end": {hasty, http.MethodGet, nil, nil, 429, "429  1"},
	} {
		url, arrivals := startScriptedVendor(t, "10", c.status)
		if c.status == http.StatusTooManyRequests {
			// The pause is for the host's name, whatever the port.
			url = strings.Replace(url, "127.0.0.1", "localhost", 1)
		}
		result := sendWithBody(c.ctx, client, c.method, url, c.body, c.headers...)
		expectEqual(t, fmt.Sprint(name, ": ", result, " ", arrivals.Load()), name+": "+c.expected)
	}
}

func TestTheBudgetBoundsTheRequestsOfAnOutage(t *testing.T) {
	url, arrivals := startScriptedVendor(t, "", 503)
	client := createRetryingClient(t, "max_retries = 2, force_closed = true")
	var group sync.WaitGroup
	for range 200 {
		group.Go(func() { expectResponse(t, client, url, "503 0") })
	}
	group.Wait()
	if count := arrivals.Load(); count < 215 || count > 230 {
		t.Errorf("the vendor got %d requests, expected 215 to 230", count)
	}
}

func TestTheCallerSaysWhichResponsesAreFailures(t *testing.T) {
	url, arrivals := startScriptedVendor(t, "", 409, 500, 200)
	isConflict := httplimit.WithFailure(func(response *http.Response) bool { return response.StatusCode == http.StatusConflict })
	expectResponse(t, createRetryingClient(t, "max_retries = 5", isConflict), url, "500 0")
	expectEqual(t, fmt.Sprint(arrivals.Load()), "2")
}

func TestAPanicIsNotRetried(t *testing.T) {
	url, arrivals := startScriptedVendor(t, "", 200)
	client := createRetryingClient(t, "max_retries = 2", httplimit.WithFailure(func(*http.Response) bool { panic("bug") }))
	if _, err := fetchURL(t.Context(), client, url); !errors.As(err, new(*limitry.PanicError)) || arrivals.Load() != 1 {
		t.Error(err, arrivals.Load())
	}
}
