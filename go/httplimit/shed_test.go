package httplimit_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"limitry"
	"limitry/httplimit"
)

func TestAShedRequestGetsA503AndItsTokensBack(t *testing.T) {
	registry, clock := loadRegistry(t, "limit.a.rules = 'fixed-window 9/day'")
	shedder := registry.LoadShedder("server")
	for range shedder.Snapshot().Limit {
		shedder.Acquire(t.Context(), limitry.PermitRequest{})
	}
	isHealthCheck := func(r *http.Request) bool { return r.URL.Path == "/health" }
	shed := httplimit.Shed(shedder, httplimit.WithTenant(getUserKey), httplimit.WithoutShedding(isHealthCheck))
	handler := httplimit.Middleware(registry.Limit("a"))(shed(http.NotFoundHandler()))
	startRequest := func(path, contentType string) chan string {
		result := make(chan string)
		go func() {
			request, response := httptest.NewRequest(http.MethodPost, path, nil), httptest.NewRecorder()
			request.Header.Set("Content-Type", contentType)
			handler.ServeHTTP(response, request)
			header := response.Header()
			result <- fmt.Sprint(response.Code, header["Retry-After"], header["Grpc-Status"], header["X-Ratelimit-Remaining"])
		}()
		return result
	}
	plain, grpc := startRequest("/", "text/plain"), startRequest("/", "application/grpc")
	for shedder.Snapshot().QueueLength < 2 {
		time.Sleep(time.Millisecond)
	}
	clock.Advance(time.Second)
	expectEqual(t, <-plain, "503 [1] [] []")
	expectEqual(t, <-grpc, "200 [1] [14] []")
	expectEqual(t, <-startRequest("/health", ""), "404 [] [] [8]")
}

func TestARequestHoldsOnePermitUntilItStreamsOrPanics(t *testing.T) {
	registry, _ := loadRegistry(t, "[shedder.server]")
	shedder := registry.LoadShedder("server")
	shed := httplimit.Shed(shedder)
	var counts []int
	handler := shed(shed(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		counts = append(counts, shedder.Snapshot().InFlight)
		if r.URL.Path == "/panic" {
			panic(http.ErrAbortHandler)
		}
		http.NewResponseController(w).Flush()
		counts = append(counts, shedder.Snapshot().InFlight)
	})))
	handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
	defer func() {
		expectEqual(t, fmt.Sprint(recover() != nil, counts, shedder.Snapshot().InFlight), "true [1 0 1] 0")
	}()
	handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/panic", nil))
}
