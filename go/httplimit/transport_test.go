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

func newVendorClient(registry *limitry.Registry) *http.Client {
	client := &http.Client{Transport: httplimit.Transport(registry.Limit("vendor"), registry.Guard("vendor"), nil)}
	return client
}

// writeSlowBody writes status, and then a long body that is still in transit when RoundTrip
// returns.
func writeSlowBody(w http.ResponseWriter, status int) {
	w.WriteHeader(status)
	w.(http.Flusher).Flush()
	time.Sleep(20 * time.Millisecond)
	w.Write(make([]byte, 200_000))
}

func fetchURL(ctx context.Context, client *http.Client, url string) (string, error) {
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	size, err := io.Copy(io.Discard, response.Body)
	return fmt.Sprint(response.StatusCode, size), err
}

func TestNodesShareAVendorsRateAndTheirWaitingTripsNoBreaker(t *testing.T) {
	start, arrivals := time.Now(), atomic.Int64{}
	vendor := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if earlier := arrivals.Add(1) - 1; time.Since(start) < time.Duration(earlier)*9900*time.Microsecond {
			t.Error("early:", earlier)
		}
		writeSlowBody(w, http.StatusOK)
	}))
	defer vendor.Close()
	var calls sync.WaitGroup
	for range 3 {
		node := loadRedisRegistry(t, fmt.Sprint(start.UnixNano()), "limit.vendor.rules = 'leaky-bucket 100/s'\nguard.vendor.max_concurrent = 100")
		defer func() { expectEqual(t, fmt.Sprint(node.Guard("vendor").Snapshot().Counts[limitry.Success]), "50") }()
		for range 50 {
			calls.Go(func() {
				actual, err := fetchURL(t.Context(), newVendorClient(node), vendor.URL)
				expectEqual(t, fmt.Sprint(actual, err), "200 200000<nil>")
			})
		}
	}
	calls.Wait()
}

type body struct {
	io.Reader
	isClosed bool
}

func (b *body) Close() error { b.isClosed = true; return nil }

func TestServerErrorsAndTimeoutsOpenTheBreaker(t *testing.T) {
	vendor := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/hung" {
			<-r.Context().Done()
		}
		writeSlowBody(w, map[string]int{"/": 200, "/absent": 404, "/down": 503, "/hung": 200}[r.URL.Path])
	}))
	defer vendor.Close()
	registry, _ := limitry.NewRegistry([]byte("limit.vendor.rules = 'gcra 6/h'\nguard.vendor = { min_calls = 4 }"))
	client := newVendorClient(registry)
	for _, row := range [][2]string{{"/absent", "404"}, {"/down", "503"}, {"/down", "503"}} {
		actual, err := fetchURL(t.Context(), client, vendor.URL+row[0])
		expectEqual(t, fmt.Sprint(actual, err), row[1]+" 200000<nil>")
	}
	if _, err := fetchURL(t.Context(), client, vendor.URL+"/hung"); !errors.Is(err, limitry.ErrTimeout) {
		t.Error(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for _, expected := range []error{limitry.ErrOpen, limitry.ErrOpen, limitry.ErrOpen, limitry.ErrDeadline} {
		if expected == limitry.ErrDeadline {
			registry.Limit("vendor").Charge(ctx, limitry.Text("127.0.0.1"), 2)
			// An open breaker refuses a request before its limit is checked.
			client.Transport = httplimit.Transport(registry.Limit("vendor"), registry.Guard("closed"), nil)
		}
		sent := &body{Reader: strings.NewReader("unsent")}
		request, _ := http.NewRequestWithContext(ctx, http.MethodPost, vendor.URL, sent)
		if _, err := client.Transport.RoundTrip(request); !errors.Is(err, expected) || !sent.isClosed {
			t.Error(err, expected, sent.isClosed)
		}
	}
}

func TestACallWaitsForAPermitAndAnUnsentCallConsumesNothing(t *testing.T) {
	var inFlight atomic.Int64
	vendor := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if inFlight.Add(1) > 2 {
			t.Error("too many at once")
		}
		writeSlowBody(w, http.StatusOK)
		inFlight.Add(-1)
	}))
	registry := loadRedisRegistry(t, fmt.Sprint(time.Now().UnixNano()), "limit.vendor.rules = ['gcra 99/day', 'in-flight 2']\nguard.vendor.min_calls = 1")
	var calls sync.WaitGroup
	for range 8 {
		calls.Go(func() {
			actual, err := fetchURL(t.Context(), newVendorClient(registry), vendor.URL)
			expectEqual(t, fmt.Sprint(actual, err), "200 200000<nil>")
		})
	}
	calls.Wait()
	vendor.Close()
	for range 30 {
		fetchURL(t.Context(), newVendorClient(registry), vendor.URL)
	}
	counts := registry.Guard("vendor").Snapshot().Counts
	left, _ := registry.Limit("vendor").PeekN(t.Context(), limitry.Text("127.0.0.1"), 0)
	if counts[limitry.ShortCircuited] == 0 || left.Remaining()+counts[limitry.Failure] != 91 {
		t.Error(left.Remaining(), counts)
	}
}
