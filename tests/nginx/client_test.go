package nginx

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
)

// response is a whole response, or if err is set, the failure to get one.
type response struct {
	status int
	header http.Header
	body   string
	err    error
}

// request is a GET over HTTP/1.1 from 127.0.0.1, unless a field says otherwise.
type request struct {
	path          string
	method        string
	body          string
	header        http.Header
	sourceAddress string
	// unixSocket replaces the server's TCP address.
	unixSocket string
}

// pendingRequest is a request that has been started on another goroutine.
type pendingRequest struct {
	result chan response
	// abort closes the request's connection, or with HTTP/2 resets its stream.
	abort context.CancelFunc
}

// sendRequest sends r on a new connection, so that the kernel picks a worker for each request.
func (s *server) sendRequest(ctx context.Context, r request) response {
	dialer := &net.Dialer{}
	if r.sourceAddress != "" {
		dialer.LocalAddr = &net.TCPAddr{IP: net.ParseIP(r.sourceAddress)}
	}
	transport := &http.Transport{DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		if r.unixSocket != "" {
			network, address = "unix", r.unixSocket
		}
		return dialer.DialContext(ctx, network, address)
	}}
	defer transport.CloseIdleConnections()
	if s.listenOptions == "http2" {
		transport.Protocols = new(http.Protocols)
		transport.Protocols.SetUnencryptedHTTP2(true)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	outgoing, err := http.NewRequestWithContext(ctx, r.method, "http://"+s.address+r.path, strings.NewReader(r.body))
	if err != nil {
		return response{err: err}
	}
	if r.header != nil {
		outgoing.Header = r.header
	}
	incoming, err := transport.RoundTrip(outgoing)
	if err != nil {
		return response{err: err}
	}
	defer incoming.Body.Close()
	body, err := io.ReadAll(incoming.Body)
	return response{incoming.StatusCode, incoming.Header, string(body), err}
}

// assertResponse sends r, and fails unless the response has expectedStatus.
func (s *server) assertResponse(r request, expectedStatus int) response {
	s.t.Helper()
	result := s.sendRequest(s.t.Context(), r)
	if result.err != nil || result.status != expectedStatus {
		s.t.Fatalf("%+v has status %d and error %v, expected status %d", r, result.status, result.err, expectedStatus)
	}
	return result
}

// assertStatuses sends a GET of path for each of expectedStatuses, and returns the last response.
func (s *server) assertStatuses(path string, expectedStatuses ...int) (last response) {
	s.t.Helper()
	for _, status := range expectedStatuses {
		last = s.assertResponse(request{path: path}, status)
	}
	return last
}

// waitForStatus repeats a GET of path until the response has expectedStatus.
func (s *server) waitForStatus(path string, expectedStatus int) {
	s.t.Helper()
	waitUntil(s.t, path+" has the status "+http.StatusText(expectedStatus), func() bool {
		return s.sendRequest(s.t.Context(), request{path: path}).status == expectedStatus
	})
}

func (s *server) startRequest(r request) pendingRequest {
	ctx, cancel := context.WithCancel(s.t.Context())
	pending := pendingRequest{make(chan response, 1), cancel}
	go func() { pending.result <- s.sendRequest(ctx, r) }()
	return pending
}

// assertStatus waits for the response, and fails unless it has expectedStatus.
func (p pendingRequest) assertStatus(t *testing.T, expectedStatus int) response {
	t.Helper()
	result := <-p.result
	requireNoError(t, result.err)
	assertEqual(t, "the status", result.status, expectedStatus)
	return result
}

// countAdmissions sends requestCount GETs of path from 20 concurrent clients. It returns the
// admitted count of each worker that has responded.
func (s *server) countAdmissions(path string, requestCount int) map[string]int {
	const clientCount = 20
	responses := make([]response, requestCount)
	var clients sync.WaitGroup
	for clientIndex := range clientCount {
		clients.Go(func() {
			for index := clientIndex; index < requestCount; index += clientCount {
				responses[index] = s.sendRequest(s.t.Context(), request{path: path})
			}
		})
	}
	clients.Wait()
	admittedCounts := map[string]int{}
	for _, result := range responses {
		switch worker := result.header.Get("X-Worker"); result.status {
		case http.StatusOK:
			admittedCounts[worker]++
		case http.StatusTooManyRequests:
			admittedCounts[worker] += 0
		default:
			s.t.Errorf("%s has status %d and error %v, expected status 200 or 429", path, result.status, result.err)
		}
	}
	return admittedCounts
}

func sumCounts(counts map[string]int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}

// adminLocation is the location that getUsage reads.
const adminLocation = "location = /limits { limitry_admin; }\n"

// getUsage returns what the client 127.0.0.1 has in use under the first rule of limit.
func (s *server) getUsage(limit string) int {
	s.t.Helper()
	var report struct {
		Keys []struct{ Rules []struct{ Used int } }
	}
	body := s.assertStatuses("/limits?key=127.0.0.1&limit="+limit, 200).body
	requireNoError(s.t, json.Unmarshal([]byte(body), &report))
	return report.Keys[0].Rules[0].Used
}

func (s *server) waitForUsage(limit string, expectedUsage int) {
	s.t.Helper()
	waitUntil(s.t, "the limit "+limit+" has the expected usage", func() bool { return s.getUsage(limit) == expectedUsage })
}

// upstream is a server behind nginx. It echoes a request's body, and sets each query parameter as a
// response header. It holds a request whose path ends with "/hold" until that is released.
type upstream struct {
	url string
	// heldRequests has a channel for each held request. Closing the channel releases the request.
	heldRequests chan chan struct{}
}

func startUpstream(t *testing.T) *upstream {
	u := &upstream{heldRequests: make(chan chan struct{}, 100)}
	listener := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if strings.HasSuffix(r.URL.Path, "/hold") {
			release := make(chan struct{})
			u.heldRequests <- release
			select {
			case <-release:
			case <-r.Context().Done():
			}
		}
		for name, values := range r.URL.Query() {
			w.Header()[name] = values
		}
		w.Write(body)
	}))
	t.Cleanup(listener.Close)
	u.url = listener.URL
	return u
}

// holdRequest starts a GET of path, and waits until the upstream holds it. The function that it
// returns lets the upstream respond.
func (s *server) holdRequest(path string) (pendingRequest, func()) {
	s.t.Helper()
	pending := s.startRequest(request{path: path})
	select {
	case release := <-s.upstream.heldRequests:
		return pending, func() { close(release) }
	case result := <-pending.result:
		s.t.Fatalf("%s has status %d and error %v, expected it to reach the upstream", path, result.status, result.err)
		return pending, nil
	}
}
