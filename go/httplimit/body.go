package httplimit

import (
	"io"
	"net/http"
	"reflect"
	"strings"
	"sync/atomic"
)

// A trackedBody is a request body that records whether it has been only partly read.
//
// [http.MaxBytesReader] makes the server close the connection through an unexported method of the
// server's own ResponseWriter, which no wrapper can have. So [responseWriter] infers from
// isPartlyRead and the status that the size limit was exceeded, and reports that to the server.
type trackedBody struct {
	io.ReadCloser
	isPartlyRead atomic.Bool
}

var maxBytesReaderType = reflect.TypeOf(http.MaxBytesReader(nil, nil, 0))

// wrapBody replaces the body of r with b, unless it is a MaxBytesReader, which already reaches the
// server and which ParseForm looks for.
func (b *trackedBody) wrapBody(r *http.Request) {
	if r.ContentLength != 0 && r.Body != nil && reflect.TypeOf(r.Body) != maxBytesReaderType {
		b.ReadCloser, r.Body = r.Body, b
	}
}

func (b *trackedBody) Read(data []byte) (int, error) {
	count, err := b.ReadCloser.Read(data)
	b.isPartlyRead.Store(err == nil)
	return count, err
}

// isRejected reports whether a response with status rejects the body as too large, or before it was
// fully read.
func (b *trackedBody) isRejected(status int) bool {
	return b.ReadCloser != nil && (status == http.StatusRequestEntityTooLarge || status >= http.StatusBadRequest && b.isPartlyRead.Load())
}

// reportOversizedBody exceeds a MaxBytesReader on the server's own ResponseWriter beneath w. HTTP/2
// ignores that.
func reportOversizedBody(w http.ResponseWriter) {
	for {
		wrapper, isWrapper := w.(interface{ Unwrap() http.ResponseWriter })
		if !isWrapper {
			break
		}
		w = wrapper.Unwrap()
	}
	io.Copy(io.Discard, http.MaxBytesReader(w, io.NopCloser(strings.NewReader("x")), 0))
}
