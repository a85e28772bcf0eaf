package httplimit

import (
	"encoding/binary"
	"io"
	"net/http"
	"strings"

	"limitry/internal/serve"
)

// A failure describes why a request is not served, in each protocol. Clients of gRPC and Connect
// read a plain 429 as "unavailable".
type failure struct {
	status                         int
	grpcCode, connectCode, message string
}

var (
	overLimit     = failure{http.StatusTooManyRequests, "8", "resource_exhausted", serve.OverLimitMessage}
	misconfigured = failure{http.StatusInternalServerError, "13", "internal", serve.NotAppliedMessage}
	unavailable   = failure{http.StatusServiceUnavailable, "14", "unavailable", serve.NotAppliedMessage}
	overloaded    = failure{http.StatusServiceUnavailable, "14", "unavailable", serve.OverloadedMessage}
)

func isGRPC(r *http.Request) bool {
	return strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc")
}

// writeRPCError writes f as the response to r if that is a gRPC or Connect call, and reports whether it
// is.
func (f failure) writeRPCError(w http.ResponseWriter, r *http.Request) bool {
	switch contentType := r.Header.Get("Content-Type"); {
	case isGRPC(r):
		f.writeGRPC(w, contentType)
	case strings.HasPrefix(contentType, "application/connect+"):
		f.writeConnectStream(w, contentType)
	case isConnectUnary(r):
		f.writeConnectUnary(w)
	default:
		return false
	}
	return true
}

// writeGRPC writes f as a gRPC Trailers-Only response.
func (f failure) writeGRPC(w http.ResponseWriter, contentType string) {
	header := w.Header()
	header["Content-Type"] = []string{contentType}
	header["Grpc-Status"] = []string{f.grpcCode}
	header["Grpc-Message"] = []string{f.message}
	w.WriteHeader(http.StatusOK)
}

func isConnectUnary(r *http.Request) bool {
	if _, hasVersion := r.Header["Connect-Protocol-Version"]; hasVersion || r.Method != http.MethodGet {
		return hasVersion
	}
	for pair := range strings.SplitSeq(r.URL.RawQuery, "&") {
		if pair == "connect=v1" {
			return true
		}
	}
	return false
}

// formatConnectError returns JSON. No code or message has a character that needs an escape.
func (f failure) formatConnectError() string {
	return `{"code":"` + f.connectCode + `","message":"` + f.message + `"}`
}

func (f failure) writeConnectUnary(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(f.status)
	io.WriteString(w, f.formatConnectError())
}

// writeConnectStream writes f as a Connect stream that has only its end-of-stream message.
func (f failure) writeConnectStream(w http.ResponseWriter, contentType string) {
	const endStreamFlag = 2
	message := `{"error":` + f.formatConnectError() + `}`
	w.Header().Set("Content-Type", contentType)
	w.WriteHeader(http.StatusOK)
	w.Write(append(binary.BigEndian.AppendUint32([]byte{endStreamFlag}, uint32(len(message))), message...))
}
