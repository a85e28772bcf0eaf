package limitry_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"testing"
	"time"

	"limitry"
)

// runInBothModes runs test under a guard that starts a goroutine for the work, and under an inline
// guard.
func runInBothModes(t *testing.T, timeout time.Duration, test func(*testing.T, *limitry.Guard)) {
	for name, inline := range map[string]bool{"goroutine": false, "inline": true} {
		t.Run(name, func(t *testing.T) {
			test(t, newGuard(func(s *limitry.GuardSettings) { s.Inline, s.Timeout = inline, timeout }))
		})
	}
}

func TestABodyOutlivesDoAndEndsWithItsCaller(t *testing.T) {
	const size = 200_000
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = w.Write(bytes.Repeat([]byte{'x'}, size))
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}))
	defer server.Close()
	fetch := func(ctx context.Context) (*http.Response, error) {
		return server.Client().Do(must(http.NewRequestWithContext(ctx, "GET", server.URL, nil)))
	}
	failFetch := func(context.Context) (*http.Response, error) { return nil, io.EOF }
	refetch := func(ctx context.Context, _ error) (*http.Response, error) { return fetch(ctx) }
	runInBothModes(t, time.Minute, func(t *testing.T, guard *limitry.Guard) {
		for name, call := range map[string]func(context.Context) (*http.Response, error){
			"Do": func(ctx context.Context) (*http.Response, error) { return limitry.Do(ctx, guard, fetch, nil) },
			"Submit": func(ctx context.Context) (*http.Response, error) {
				return limitry.Submit(ctx, guard, fetch, nil).Collect()
			},
			"fallback": func(ctx context.Context) (*http.Response, error) { return limitry.Do(ctx, guard, failFetch, refetch) },
		} {
			ctx, cancel := context.WithCancel(t.Context())
			body := must(call(ctx)).Body
			runtime.GC()
			if _, err := io.CopyN(io.Discard, body, size); err != nil {
				t.Errorf("%s: %v", name, err)
			}
			cancel()
			if _, err := body.Read(make([]byte, 1)); !errors.Is(err, context.Canceled) {
				t.Errorf("%s, after the cancel: %v", name, err)
			}
			body.Close()
		}
	})
}

func TestCancellationClosesTheDoneChannelOfACollectedContext(t *testing.T) {
	runInBothModes(t, time.Minute, func(t *testing.T, guard *limitry.Guard) {
		ctx, cancel := context.WithCancel(t.Context())
		done := must(limitry.Do(ctx, guard, func(ctx context.Context) (<-chan struct{}, error) { return ctx.Done(), nil }, nil))
		for range 3 {
			runtime.GC()
		}
		select {
		case <-done:
			t.Error("the channel closed when Do returned, expected it to stay open")
		default:
		}
		cancel()
		<-done
	})
}

func TestAFailureOrATimeoutEndsTheWorksContext(t *testing.T) {
	runInBothModes(t, 50*time.Millisecond, func(t *testing.T, guard *limitry.Guard) {
		for _, expected := range []error{context.Canceled, context.DeadlineExceeded} {
			derived := make(chan context.Context, 1)
			_, _ = limitry.Do(t.Context(), guard, func(ctx context.Context) (int, error) {
				child, cancel := context.WithCancel(ctx)
				t.Cleanup(cancel)
				derived <- child
				if expected == context.DeadlineExceeded {
					<-child.Done()
				}
				return 0, io.EOF
			}, nil)
			child := <-derived
			<-child.Done()
			if child.Err() != expected || context.Cause(child) != expected {
				t.Errorf("got %v and %v, expected %v", child.Err(), context.Cause(child), expected)
			}
		}
	})
}

func TestSuccessesDoNotLeakUnderALongLivedContext(t *testing.T) {
	const calls = 20_000
	countHeapObjects := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapObjects)
	}
	runInBothModes(t, time.Hour, func(t *testing.T, guard *limitry.Guard) {
		before := countHeapObjects()
		for range calls {
			must(limitry.Do(t.Context(), guard, func(ctx context.Context) (context.CancelFunc, error) {
				child, cancel := context.WithCancel(ctx)
				return cancel, child.Err()
			}, nil))()
		}
		for start := time.Now(); countHeapObjects()-before > calls/10; {
			if time.Since(start) > 10*time.Second {
				t.Fatalf("%d objects are left", countHeapObjects()-before)
			}
		}
	})
}
