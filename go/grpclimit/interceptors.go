// Package grpclimit puts the methods of a grpc-go server under a [limitry.Limit].
package grpclimit

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"limitry"
	"limitry/internal/serve"
)

// A Call describes a gRPC call to the functions in an [Option].
type Call struct {
	// Context has the metadata, the peer, and the values that earlier interceptors have added.
	Context context.Context
	// Method is the full name, such as "/shop.Cart/Add".
	Method string
	// Request is the message of a unary call, and nil for a stream.
	Request any
}

type extractor = serve.Extractor[Call]

// An Option is a setting for [Unary] or [Stream].
type Option func(extractors []extractor) []extractor

// newOption returns an option that applies change to the first limit, and not to those from [And].
func newOption(change func(*extractor)) Option {
	return func(extractors []extractor) []extractor { change(&extractors[0]); return extractors }
}

// WithKey counts a call against the key that getKey returns or, if it returns false, against the
// client's address.
func WithKey(getKey func(Call) (limitry.Key, bool)) Option {
	return newOption(func(r *extractor) { r.Key = getKey })
}

// WithPlan selects each call's plan with the function plan, typically from authentication data. See
// [limitry.Limit.Plan].
func WithPlan(plan func(Call) string) Option { return newOption(func(r *extractor) { r.Plan = plan }) }

// WithRules applies the rules that getRules returns to each call. See [limitry.Limit.WithRules]. If
// getRules returns "", the call's plan applies. A call whose rules cannot be used fails with
// INTERNAL.
func WithRules(getRules func(Call) limitry.Rule) Option {
	return newOption(func(r *extractor) { r.Rules = getRules })
}

// An Admission is what the interceptors around a handler have charged its call. Its methods Settle
// and SettleWithUsage are as for httplimit's Admission.
type Admission = serve.Admission

// AdmissionFromContext returns the admission of the call or the stream that ctx belongs to. It is
// safe for concurrent use, and can be settled after the handler has returned. Unless the
// interceptor has [WithCost], get it before the handler returns.
func AdmissionFromContext(ctx context.Context) Admission { return serve.AdmissionFromContext(ctx) }

// WithCost computes each call's cost in tokens with the function cost. The default cost is 1. A
// handler can correct an estimate through [AdmissionFromContext].
func WithCost(cost func(Call) uint64) Option { return newOption(func(r *extractor) { r.Cost = cost }) }

// WithSkip exempts from this limit each call for which skip returns true. Such a call is not
// counted.
func WithSkip(skip func(Call) bool) Option { return newOption(func(r *extractor) { r.Skip = skip }) }

// And adds limit, with its own options. A call consumes tokens from all the limits or from none.
func And(limit *limitry.Limit, options ...Option) Option {
	return func(extractors []extractor) []extractor { return append(extractors, applyOptions(limit, options)...) }
}

func applyOptions(limit *limitry.Limit, options []Option) []extractor {
	extractors := []extractor{{Limit: limit}}
	for _, option := range options {
		extractors = option(extractors)
	}
	return extractors
}

// Unary returns an interceptor that counts each call against its client's address.
//
// A refusal is RESOURCE_EXHAUSTED, with the time until a retry in a RetryInfo detail and in the
// trailer grpc-retry-pushback-ms. The interceptor sleeps for a leaky bucket's delay. A call's
// tokens are refunded if its context ends during the delay, or if a later interceptor of this
// package refuses it. A call with no key, or under a limit that the rules do not define, fails with
// INTERNAL, and the cause is logged. Interceptors with the same limit and key charge a call once,
// as [limitry.Request.Merge] combines their costs and plans.
func Unary(limit *limitry.Limit, options ...Option) grpc.UnaryServerInterceptor {
	extractors := applyOptions(limit, options)
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
		err = interceptCall(extractors, Call{ctx, info.FullMethod, request}, func(ctx context.Context) error {
			response, err = handler(ctx, request)
			return err
		})
		return response, err
	}
}

// Stream is [Unary] for streams. Opening one is one call, which is in flight until it ends.
func Stream(limit *limitry.Limit, options ...Option) grpc.StreamServerInterceptor {
	extractors := applyOptions(limit, options)
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		return interceptCall(extractors, Call{stream.Context(), info.FullMethod, nil}, func(ctx context.Context) error {
			return handler(server, scopedStream{stream, ctx})
		})
	}
}

// A scopedStream is a stream with the context that an interceptor has derived.
type scopedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s scopedStream) Context() context.Context { return s.ctx }

// A refusalError is the error of a call that an interceptor has refused.
type refusalError struct{ status *status.Status }

func (r refusalError) Error() string              { return r.status.Err().Error() }
func (r refusalError) GRPCStatus() *status.Status { return r.status }

// interceptCall runs handle if the limits of extractors admit call, and otherwise returns a
// refusalError.
func interceptCall(extractors []extractor, call Call, handle func(context.Context) error) error {
	requests, isLimited, err := serve.AppendRequests(make([]limitry.Request, 0, 2), extractors, call, getPeer)
	if !isLimited {
		return handle(call.Context)
	}
	scope := new(serve.Scope)
	if serve.HasCostFunc(extractors) {
		scope.EnableLateSettlement()
	}
	defer scope.Release()
	var decision limitry.Decision
	if err == nil {
		decision, _, err = scope.Enter(call.Context, requests)
	}
	switch {
	case decision.Allowed():
		err = handle(scope)
		if err != nil && errors.As(err, new(refusalError)) {
			scope.Refund()
		}
		return err
	case err == nil:
		plain := status.New(codes.ResourceExhausted, serve.OverLimitMessage)
		return refusalError{addRetryTime(call.Context, plain, decision.RetryAfter(), serve.PushbackMillis(decision))}
	}
	return convertError(err)
}

// convertError returns the refusal of a call that could not be evaluated because of err.
func convertError(err error) error {
	switch {
	case serve.IsConfigurationError(err):
		return refusalError{status.New(codes.Internal, serve.NotAppliedMessage)}
	case errors.Is(err, limitry.ErrClosed):
		return refusalError{status.New(codes.Unavailable, serve.NotAppliedMessage)}
	}
	return refusalError{status.FromContextError(err)}
}

// addRetryTime sets the pushback trailer of ctx's call, and returns plain with retryAfter as a detail.
func addRetryTime(ctx context.Context, plain *status.Status, retryAfter time.Duration, pushbackMillis int64) *status.Status {
	// SetTrailer fails only outside a server, where there are no trailers.
	_ = grpc.SetTrailer(ctx, metadata.Pairs(serve.PushbackTrailerName, strconv.FormatInt(pushbackMillis, 10)))
	detailed, err := plain.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(retryAfter)})
	if err != nil || retryAfter == 0 {
		return plain
	}
	return detailed
}

// getPeer is the [serve.PeerFunc] for a gRPC call.
func getPeer(call Call, header string) (address netip.Addr, lines []string, isKnown bool) {
	if from, ok := peer.FromContext(call.Context); ok {
		switch from := from.Addr.(type) {
		case *net.TCPAddr:
			address = from.AddrPort().Addr()
		case *net.UnixAddr:
			isKnown = true
		case net.Addr:
			addressAndPort, _ := netip.ParseAddrPort(from.String())
			address = addressAndPort.Addr()
		}
	}
	if header != "" {
		lines = metadata.ValueFromIncomingContext(call.Context, header)
	}
	return address, lines, isKnown || address.IsValid()
}
