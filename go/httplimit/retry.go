package httplimit

import (
	"context"
	"io"
	"net/http"
	"sync"
	"time"
)

// maxDrainedBytes is the largest body that is read so that its connection can serve the retry.
const maxDrainedBytes = 16 << 10

// canRepeat reports whether request is idempotent, and its body can be sent again.
func canRepeat(request *http.Request) bool {
	if request.Body != nil && request.Body != http.NoBody && request.GetBody == nil {
		return false
	}
	switch request.Method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete:
		return true
	}
	// As in net/http, a header with no value marks the request and is not sent.
	_, hasKey := request.Header["Idempotency-Key"]
	_, hasPrefixedKey := request.Header["X-Idempotency-Key"]
	return hasKey || hasPrefixedKey
}

// rewindRequest returns request with a new reader of its body.
func rewindRequest(request *http.Request) (*http.Request, error) {
	if request.Body == nil || request.Body == http.NoBody {
		return request, nil
	}
	rewound := request.WithContext(request.Context())
	var err error
	rewound.Body, err = request.GetBody()
	return rewound, err
}

// discardResponse closes the body of response, which may be nil. It waits briefly for a short body
// first, since closing an unread one ends its connection. As with net/http's own bodies, Close must
// interrupt a Read.
func discardResponse(response *http.Response) {
	if response == nil || response.Body == nil {
		return
	}
	closeBody := sync.OnceFunc(func() { response.Body.Close() })
	defer closeBody()
	if response.ContentLength >= 0 && response.ContentLength <= maxDrainedBytes {
		timer := time.AfterFunc(10*time.Millisecond, closeBody)
		defer timer.Stop()
		io.CopyN(io.Discard, response.Body, maxDrainedBytes)
	}
}

// sleep waits for duration, or returns the error of ctx if that ends first.
func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
