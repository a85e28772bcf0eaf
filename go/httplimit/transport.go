package httplimit

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"limitry"
)

// Transport returns a RoundTripper for calls to a dependency. Each request waits, in order of
// arrival, for a permit in the guard's bulkhead and for limit, and is then sent through base under
// guard. If limit or guard is nil, that step is skipped. A nil base is [http.DefaultTransport].
//
// The limit's key is the host in the request's URL, in lower case. Each host and port has its own
// breaker and bulkhead. The wait does not count toward the guard's timeout. It ends immediately
// with [limitry.ErrOpen] if the breaker is open, and with [limitry.ErrDeadline] if the limit cannot
// admit the request before the context's deadline. Under an in-flight rule, a request counts until
// its response's body is read or closed. A request that is not sent consumes nothing.
//
// An error or a 5xx status counts as a failure, but the response is still returned to the caller.
// The timeout ends when the response's headers arrive, and the request runs on the caller's
// goroutine.
//
// A 429 or 503 with Retry-After pauses the host's key, for up to 10 minutes: see [limitry.Limit.Pause].
// If the guard has MaxRetries, a request that fails or gets a 429 is sent again, as
// [limitry.Guard.ReserveRetry] allows. It must be idempotent or have an Idempotency-Key, and any body
// needs GetBody. The caller gets the result of the last attempt that was sent.
func Transport(
	limit *limitry.Limit, guard *limitry.Guard, base http.RoundTripper, options ...TransportOption,
) http.RoundTripper {
	if base == nil {
		base = http.DefaultTransport
	}
	t := &transport{limit, guard, base, hasServerErrorStatus}
	for _, option := range options {
		option(t)
	}
	return t
}

// A TransportOption is a setting for [Transport].
type TransportOption func(*transport)

// WithFailure lets isFailure say which responses are failures, for the breaker and for retries. By
// default, those with a 5xx status are.
func WithFailure(isFailure func(*http.Response) bool) TransportOption {
	return func(t *transport) {
		if isFailure != nil {
			t.isFailure = isFailure
		}
	}
}

func hasServerErrorStatus(response *http.Response) bool {
	return response.StatusCode >= http.StatusInternalServerError
}

type transport struct {
	limit     *limitry.Limit
	guard     *limitry.Guard
	base      http.RoundTripper
	isFailure func(*http.Response) bool
}

// An attempt is one try at sending a request. It has a response or an error.
type attempt struct {
	response *http.Response
	err      error
	isSent   bool
	// isRetryable is true if the attempt was sent, and has failed or got a 429.
	isRetryable bool
	retryAfter  time.Duration
	admission   *limitry.Admission
}

func (t *transport) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx := request.Context()
	host := strings.ToLower(request.URL.Hostname())
	endpoint := getEndpoint(host, request.URL)
	last := t.send(request, host, endpoint, nil)
	for attemptCount := 1; last.isRetryable && canRepeat(request); attemptCount++ {
		delay, mayRetry := t.guard.ReserveRetry(ctx, endpoint, attemptCount, last.retryAfter)
		if !mayRetry {
			break
		}
		last.admission.Release()
		if err := sleep(ctx, delay); err != nil {
			discardResponse(last.response)
			return nil, err
		}
		rewound, err := rewindRequest(request)
		if err != nil {
			break
		}
		next := t.send(rewound, host, endpoint, last.response)
		if !next.isSent {
			break
		}
		last = next
	}
	if response := last.response; response != nil && response.Body != nil && response.Body != http.NoBody &&
		response.StatusCode != http.StatusSwitchingProtocols {
		response.Body = &responseBody{ReadCloser: response.Body, admission: last.admission}
	} else {
		last.admission.Release()
	}
	return last.response, last.err
}

// send makes one attempt at request. If that is sent, it first discards the earlier response, which may
// be nil.
func (t *transport) send(request *http.Request, host, endpoint string, earlier *http.Response) (result attempt) {
	key := limitry.Text(host)
	work := func(ctx context.Context) (isFailure bool, err error) {
		result.isSent = true
		discardResponse(earlier)
		response, err := t.base.RoundTrip(request.WithContext(ctx))
		result.response = response
		if err != nil {
			return false, err
		}
		if value := response.Header.Get("Retry-After"); value != "" {
			result.retryAfter = limitry.ParseRetryAfter(response.StatusCode, value, response.Header.Get("Date"))
		}
		if result.retryAfter > 0 && t.limit != nil {
			// This comes before the permit's release, so that its next holder sees the pause. If the
			// pause cannot be stored, the caller still gets the response.
			_ = t.limit.Pause(ctx, key, result.retryAfter)
		}
		isFailure = t.isFailure(response)
		result.isRetryable = isFailure || response.StatusCode == http.StatusTooManyRequests
		return isFailure, nil
	}
	limitRequest := limitry.Request{Limit: t.limit, Key: key, Cost: 1}
	result.admission, result.err = limitry.RunOutgoing(request.Context(), t.guard, endpoint, limitRequest, work)
	switch {
	case !result.isSent:
		if request.Body != nil {
			request.Body.Close()
		}
	case result.err != nil:
		if result.response != nil && result.response.Body != nil {
			result.response.Body.Close()
		}
		_, hasPanicked := errors.AsType[*limitry.PanicError](result.err)
		result.response, result.isRetryable = nil, !hasPanicked
	}
	return result
}

// getEndpoint returns host with the port of target, or "" if host is empty.
func getEndpoint(host string, target *url.URL) string {
	if host == "" {
		return ""
	}
	defaultPort := "80"
	if target.Scheme == "https" {
		defaultPort = "443"
	}
	return net.JoinHostPort(host, cmp.Or(target.Port(), defaultPort))
}

// A responseBody releases its request's admission when it is fully read, fails or is closed.
type responseBody struct {
	io.ReadCloser
	admission *limitry.Admission
	once      sync.Once
}

func (b *responseBody) Read(data []byte) (int, error) {
	count, err := b.ReadCloser.Read(data)
	if err != nil {
		b.once.Do(b.admission.Release)
	}
	return count, err
}

func (b *responseBody) Close() error {
	defer b.once.Do(b.admission.Release)
	return b.ReadCloser.Close()
}

// CloseIdleConnections is for [http.Client.CloseIdleConnections].
func (t *transport) CloseIdleConnections() {
	if base, ok := t.base.(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}
