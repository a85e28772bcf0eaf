package httplimit

import (
	"bufio"
	"context"
	"net"
	"net/http"
	"strconv"
	"time"

	"limitry"
	"limitry/internal/serve"
)

// A ShedOption is a setting for [Shed].
type ShedOption func(*serve.Shedding[*http.Request])

// WithTenant selects each request's tenant with getTenant. Requests for which it returns false are one
// tenant.
func WithTenant(getTenant func(*http.Request) (limitry.Key, bool)) ShedOption {
	return func(s *serve.Shedding[*http.Request]) { s.Tenant = getTenant }
}

// WithPriority selects each request's priority with getPriority.
func WithPriority(getPriority func(*http.Request) limitry.Priority) ShedOption {
	return func(s *serve.Shedding[*http.Request]) { s.Priority = getPriority }
}

// WithoutShedding passes on each request for which skip returns true, without a permit.
func WithoutShedding(skip func(*http.Request) bool) ShedOption {
	return func(s *serve.Shedding[*http.Request]) { s.Skip = skip }
}

// Shed returns a wrapper that puts a handler under shedder. A request that is shed gets a 503 with
// Retry-After, or for gRPC and Connect, UNAVAILABLE.
//
// A request holds its permit until its handler returns, flushes or hijacks the connection, so a stream
// does not keep one. A 5xx status, a panic, or a context that ends counts as a failure, and a 4xx status
// is not measured.
//
// Put Shed inside any [Middleware]. A request then holds no permit during a leaky bucket's delay, and
// its tokens are refunded if it is shed.
func Shed(shedder *limitry.LoadShedder, options ...ShedOption) func(http.Handler) http.Handler {
	shedding := serve.Shedding[*http.Request]{Shedder: shedder}
	for _, option := range options {
		option(&shedding)
	}
	return func(next http.Handler) http.Handler { return &shedHandler{shedding, next} }
}

type shedHandler struct {
	serve.Shedding[*http.Request]
	next http.Handler
}

func (h *shedHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !h.NeedsPermit(r.Context(), r) {
		h.next.ServeHTTP(w, r)
		return
	}
	ctx, permit, err := h.Acquire(r.Context(), r)
	if err != nil {
		writeShedResponse(w, r, err)
		return
	}
	// This has an effect only after a panic.
	defer permit.Fail()
	response := &permitWriter{responseWriter: responseWriter{ResponseWriter: w}, ctx: ctx, permit: permit}
	request := r.WithContext(ctx)
	response.body.wrapBody(request)
	h.next.ServeHTTP(response, request)
	response.releasePermit()
	copyHandlerChanges(r, request)
}

// writeShedResponse responds to r, for which Acquire has returned err.
func writeShedResponse(w http.ResponseWriter, r *http.Request, err error) {
	header := w.Header()
	markAsRefused(header)
	failure := unavailable
	if retryAfter, isShed := serve.GetRetryAfter(err); isShed {
		failure = overloaded
		header.Set("Retry-After", strconv.FormatInt(int64((retryAfter+time.Second-1)/time.Second), 10))
		header.Set("Cache-Control", "no-store")
		if isGRPC(r) {
			header.Set(serve.PushbackTrailerName, strconv.FormatInt(retryAfter.Milliseconds(), 10))
		}
	} else if serve.IsConfigurationError(err) {
		failure = misconfigured
	}
	if !failure.writeRPCError(w, r) {
		w.WriteHeader(failure.status)
	}
}

// A permitWriter records a response's status, and releases its request's permit when a stream begins.
type permitWriter struct {
	responseWriter
	ctx    context.Context
	permit *limitry.ShedderPermit
	// status is 0 until a final status has been written.
	status int
}

func (w *permitWriter) releasePermit() {
	w.commit()
	switch {
	case w.wasRefused || w.status >= http.StatusBadRequest && w.status < http.StatusInternalServerError:
		w.permit.Discard()
	case w.status >= http.StatusInternalServerError || w.ctx.Err() != nil:
		w.permit.Fail()
	default:
		w.permit.Release()
	}
}

func (w *permitWriter) WriteHeader(status int) {
	if !w.isCommitted && status >= http.StatusOK {
		w.status = status
	}
	w.responseWriter.WriteHeader(status)
}

func (w *permitWriter) Flush() { _ = w.FlushError() }

func (w *permitWriter) FlushError() error {
	w.releasePermit()
	return w.responseWriter.FlushError()
}

func (w *permitWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.releasePermit()
	return w.responseWriter.Hijack()
}
