// Package httplimit puts net/http's handlers and clients under a [limitry.Limit], and serves a
// registry's metrics.
package httplimit

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"

	"limitry"
	"limitry/internal/serve"
)

type extractor = serve.Extractor[*http.Request]

// An Option is a setting for [Middleware].
type Option func(*settings)

type settings struct {
	// Options apply to extractors[0]. And appends the others.
	extractors []extractor
	refuse     func(http.ResponseWriter, *http.Request, limitry.Decision)
}

// WithKey counts a request against the key that getKey returns or, if it returns false, against the
// client's address.
func WithKey(getKey func(*http.Request) (limitry.Key, bool)) Option {
	return func(s *settings) { s.extractors[0].Key = getKey }
}

// WithPlan selects each request's plan with the function plan, typically from authentication data.
// See [limitry.Limit.Plan].
func WithPlan(plan func(*http.Request) string) Option {
	return func(s *settings) { s.extractors[0].Plan = plan }
}

// WithRules applies the rules that getRules returns to each request, typically from a customer's
// record that authentication has put in its context. See [limitry.Limit.WithRules]. If getRules
// returns "", the request's plan applies. A request whose rules cannot be used gets a 500.
func WithRules(getRules func(*http.Request) limitry.Rule) Option {
	return func(s *settings) { s.extractors[0].Rules = getRules }
}

// An Admission is what the middleware around a handler has charged its request. It has two methods:
//
//	Settle(limit *limitry.Limit, actualCost uint64)
//	SettleWithUsage(ctx context.Context, limit *limitry.Limit, actualCost uint64) ([]limitry.RuleUsage, error)
//
// They end the request's charge to limit, under whichever plan, rules and keys it was made, as the
// methods of [limitry.Reservation] do. A limit that is never settled keeps its estimate.
type Admission = serve.Admission

// AdmissionFromContext returns the admission of the request that ctx belongs to. It is safe for
// concurrent use, and can be settled after the handler has returned. Unless the middleware has
// [WithCost], get it before the handler returns. A request that passed no middleware has an
// admission with no charges.
func AdmissionFromContext(ctx context.Context) Admission { return serve.AdmissionFromContext(ctx) }

// WithCost computes each request's cost in tokens with the function cost. The default cost is 1. A
// handler can correct an estimate through [AdmissionFromContext].
func WithCost(cost func(*http.Request) uint64) Option {
	return func(s *settings) { s.extractors[0].Cost = cost }
}

// WithSkip exempts from this limit each request for which skip returns true. Such a request is not
// counted.
func WithSkip(skip func(*http.Request) bool) Option {
	return func(s *settings) { s.extractors[0].Skip = skip }
}

// And adds limit, with its own key, plan, rules, cost and skip options. A request consumes tokens from all
// the limits or from none, and a refusal's [limitry.Decision.RefusedBy] is the index of the limit
// that refused.
func And(limit *limitry.Limit, options ...Option) Option {
	added := applyOptions(limit, options)
	return func(s *settings) {
		s.extractors = append(s.extractors, added.extractors...)
		if added.refuse != nil {
			s.refuse = added.refuse
		}
	}
}

// WithRefusalFunc lets refuse write the status and the body of a refusal, whose headers are already
// set. It does not apply to gRPC or Connect calls.
func WithRefusalFunc(refuse func(http.ResponseWriter, *http.Request, limitry.Decision)) Option {
	return func(s *settings) { s.refuse = refuse }
}

// WithRefusal is [WithRefusalFunc] for a handler that does not need the decision.
func WithRefusal(refuse http.Handler) Option {
	if refuse == nil {
		return WithRefusalFunc(nil)
	}
	return WithRefusalFunc(func(w http.ResponseWriter, r *http.Request, _ limitry.Decision) { refuse.ServeHTTP(w, r) })
}

func applyOptions(limit *limitry.Limit, options []Option) settings {
	s := settings{extractors: []extractor{{Limit: limit}}}
	for _, option := range options {
		option(&s)
	}
	return s
}

// Middleware returns a wrapper that counts each request against its client's address. Wrap a
// router's routes, so that no alternative spelling of a path bypasses the limit.
//
// A refusal is a 429 with an empty body, and Retry-After unless no wait will help. For gRPC and
// Connect it is RESOURCE_EXHAUSTED. Every response to which a rule applied has the
// [limitry.Headers]. The middleware sleeps for a leaky bucket's delay. A request's tokens are
// refunded if its context ends during the delay, or if an inner middleware refuses it. Under an
// in-flight rule, a request counts until its handler returns.
//
// Middleware with the same limit and key charges a request once, as [limitry.Request.Merge]
// combines their costs and plans.
//
// A request with no key, or under a limit that the rules do not define, gets a 500, and the cause
// is logged. A request whose context ends, or whose registry is closed, gets a 503.
func Middleware(limit *limitry.Limit, options ...Option) func(http.Handler) http.Handler {
	s := applyOptions(limit, options)
	return func(next http.Handler) http.Handler { return &handler{s, next, serve.HasCostFunc(s.extractors)} }
}

// Metrics serves a registry's metrics to Prometheus.
func Metrics(registry *limitry.Registry) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		io.WriteString(w, registry.Metrics())
	})
}

// Admin shows operators a registry's limits, their most refused keys, and one key's state, as
// [limitry.Registry.Admin] does. It has no authentication, and keys can be secrets, so mount it
// where only operators can reach it.
func Admin(registry *limitry.Registry) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		status, json := http.StatusMethodNotAllowed, ""
		if r.Method == http.MethodGet || r.Method == http.MethodHead {
			status, json = registry.Admin(r.URL.RawQuery)
		}
		w.Header().Set("Allow", "GET, HEAD")
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.WriteHeader(status)
		io.WriteString(w, json)
	})
}

type handler struct {
	settings
	next        http.Handler
	hasCostFunc bool
}

// refusedHeaderName marks the response to a request that a middleware has refused. The headers are
// the only state that passes back out through third-party middleware. HTTP allows no colon in a
// name, so this header is never sent and no upstream can set it.
const refusedHeaderName = "Limitry:Refused"

// A requestState holds all of one request's heap data, so that it takes one allocation. It just fits in
// the allocator's size class of 768 bytes.
type requestState struct {
	scope    serve.Scope
	request  http.Request
	response responseWriter
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	requests, isLimited, err := serve.AppendRequests(make([]limitry.Request, 0, 2), h.extractors, r, getPeer)
	if !isLimited {
		h.next.ServeHTTP(w, r)
		return
	}
	state := new(requestState)
	state.response.ResponseWriter, state.response.scope = w, &state.scope
	if err != nil {
		h.writeRefusal(&state.response, r, limitry.Decision{}, err)
		return
	}
	defer state.scope.Release()
	if h.hasCostFunc {
		state.scope.EnableLateSettlement()
	}
	decision, headers, err := state.scope.Enter(r.Context(), requests)
	state.response.values, state.response.namedHeaders = headers, state.scope.GetNamedHeaders()
	if !decision.Allowed() {
		h.writeRefusal(&state.response, r, decision, err)
		return
	}

	state.request = *r.WithContext(&state.scope)
	state.response.body.wrapBody(&state.request)
	// A framework such as gin gives the handler its own ResponseWriter, so the headers must be set
	// before the handler runs.
	state.response.mergeHeaders(w.Header())
	writeNamedHeaders(w.Header(), state.response.namedHeaders)
	h.next.ServeHTTP(&state.response, &state.request)
	state.response.commit()
	if state.response.wasRefused {
		state.scope.Refund()
	}
	copyHandlerChanges(r, &state.request)
}

// copyHandlerChanges updates original from the copy that its handler was given. The server removes the
// temporary files of the original's form, and outer middleware reads its pattern.
func copyHandlerChanges(original, handled *http.Request) {
	if handled.MultipartForm != original.MultipartForm {
		original.MultipartForm = handled.MultipartForm
	}
	if handled.Pattern != original.Pattern {
		original.Pattern = handled.Pattern
	}
}

// markAsRefused makes any outer middleware refund the request whose response has header. It removes the
// rate-limit headers that such middleware has set.
func markAsRefused(header http.Header) {
	for _, name := range limitHeaderNames {
		delete(header, name)
	}
	header[refusedHeaderName] = nil
}

// writeRefusal responds to r in its own protocol, with refusal or, if it is not nil, with err.
func (h *handler) writeRefusal(
	response *responseWriter, r *http.Request, refusal limitry.Decision, err error,
) {
	w := response.ResponseWriter
	header := w.Header()
	markAsRefused(header)
	failure := overLimit
	switch {
	case err == nil:
		response.mergeHeaders(header)
		writeNamedHeaders(header, response.namedHeaders)
		if response.values.RetryAfter > 0 {
			header.Set("Retry-After", strconv.FormatUint(response.values.RetryAfter, 10))
		}
		header.Set("Cache-Control", "no-store")
	case serve.IsConfigurationError(err):
		failure = misconfigured
	default:
		failure = unavailable
	}
	if err == nil && isGRPC(r) {
		header.Set(serve.PushbackTrailerName, strconv.FormatInt(serve.PushbackMillis(refusal), 10))
	}
	switch {
	case failure.writeRPCError(w, r):
	case err == nil && h.refuse != nil:
		h.refuse(w, r, refusal)
	default:
		w.WriteHeader(failure.status)
	}
}

// getPeer is the [serve.PeerFunc] for an HTTP request.
func getPeer(r *http.Request, header string) (peer netip.Addr, lines []string, isKnown bool) {
	addressAndPort, err := netip.ParseAddrPort(r.RemoteAddr)
	peer = addressAndPort.Addr()
	if err != nil {
		// Some middleware sets RemoteAddr to an address with no port. A Unix socket has no address.
		peer, _ = netip.ParseAddr(r.RemoteAddr)
	}
	isKnown = peer.IsValid()
	if !isKnown {
		_, isKnown = r.Context().Value(http.LocalAddrContextKey).(*net.UnixAddr)
	}
	if header != "" {
		lines = r.Header[header]
	}
	return peer, lines, isKnown
}
