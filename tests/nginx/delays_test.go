package nginx

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// protocols has the options of the listen directive for each version of HTTP.
var protocols = map[string]string{"HTTP1": "", "HTTP2": "http2"}

func TestALeakyBucketSpacesRequests(t *testing.T) {
	t.Parallel()
	const interval = 200 * time.Millisecond
	for backend, section := range sharedBackends {
		for protocol, listenOptions := range protocols {
			t.Run(backend+" "+protocol, func(t *testing.T) {
				t.Parallel()
				s := startServer(t, settings{
					rules:         section + "[limit.api]\nrules = ['leaky-bucket 5/s queue 4']",
					locations:     "location /api { limitry_limit api; proxy_pass @UPSTREAM@; }",
					listenOptions: listenOptions,
					workerCount:   2,
				})
				// The body exceeds nginx's buffers, so it is still unread during the delay.
				body := strings.Repeat("0123456789", 20_000)
				start := time.Now()
				results := make(chan response)
				for range 4 {
					go func() {
						results <- s.sendRequest(t.Context(), request{path: "/api", method: "POST", body: body})
					}()
				}
				var waitTimes []float64
				for index := range 4 {
					result := <-results
					if elapsed, minimum := time.Since(start), time.Duration(index)*interval; elapsed < minimum {
						t.Errorf("response %d arrived after %v, expected at least %v", index, elapsed, minimum)
					}
					assertEqual(t, "the status", result.status, 200)
					assertEqual(t, "whether the upstream received the body", result.body == body, true)
					seconds, _ := strconv.ParseFloat(result.header.Get("X-Wait-Time"), 64)
					waitTimes = append(waitTimes, seconds)
				}
				if longest := slices.Max(waitTimes); longest == 0 || longest > time.Since(start).Seconds()+0.01 {
					t.Errorf("$limitry_wait_time is %v, expected a maximum above 0 and within %v", waitTimes, time.Since(start))
				}
			})
		}
	}
}

func TestAnAbortCancelsADelayedRequest(t *testing.T) {
	t.Parallel()
	for backend, section := range sharedBackends {
		for protocol, listenOptions := range protocols {
			t.Run(backend+" "+protocol, func(t *testing.T) {
				s := startServer(t, settings{
					rules:         section + "[limit.api]\nrules = ['leaky-bucket 1/day queue 2']",
					locations:     apiLocation + adminLocation,
					listenOptions: listenOptions,
				})
				s.assertStatuses("/api", 200)
				delayed := s.startRequest(request{path: "/api?delayed"})
				// The only worker serves these requests during the delay.
				s.waitForUsage("api", 2)
				s.assertStatuses("/api", 429)

				delayed.abort()
				s.waitForLog("access.log", "/api?delayed 499 cancelled")
				s.waitForUsage("api", 1)
			})
		}
	}
}

func TestPostActionOutlastsAnAbortedDelay(t *testing.T) {
	t.Parallel()
	s := startServer(t, settings{
		rules: hostSection + "[limit.api]\nrules = ['leaky-bucket 1/3s queue 2']",
		locations: adminLocation + apiLocation + `
			location /audited { limitry_limit api; post_action /hold; empty_gif; }
			location /hold { proxy_ignore_client_abort on; proxy_pass @UPSTREAM@; }`,
	})
	s.assertStatuses("/api", 200)
	delayed := s.startRequest(request{path: "/audited"})
	s.waitForUsage("api", 2)
	delayed.abort()
	s.waitForUsage("api", 0)
	assertEqual(t, "the number of requests to the upstream", len(s.upstream.heldRequests), 1)
	close(<-s.upstream.heldRequests)
	s.waitForLog("access.log", " cancelled")
}

func TestPipelinedRequestsAreDelayedAndReleasedInOrder(t *testing.T) {
	t.Parallel()
	for backend, section := range sharedBackends {
		t.Run(backend, func(t *testing.T) {
			s := startServer(t, settings{
				rules:     section + "[limit.api]\nrules = ['leaky-bucket 20/s queue 5', 'token-bucket 1/day burst 3', 'in-flight 1']",
				locations: apiLocation,
			})
			connection, err := net.Dial("tcp", s.address)
			requireNoError(t, err)
			defer connection.Close()
			requireNoError(t, connection.SetDeadline(time.Now().Add(timeout)))
			expectedStatuses := []int{200, 200, 200, 429, 429}
			_, err = io.WriteString(connection, strings.Repeat("GET /api HTTP/1.1\r\nHost: a\r\n\r\n", len(expectedStatuses)))
			requireNoError(t, err)
			reader := bufio.NewReader(connection)
			for index, expectedStatus := range expectedStatuses {
				incoming, err := http.ReadResponse(reader, nil)
				requireNoError(t, err)
				incoming.Body.Close()
				assertEqual(t, "the status of response "+strconv.Itoa(index), incoming.StatusCode, expectedStatus)
			}
		})
	}
}
