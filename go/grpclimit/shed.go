package grpclimit

import (
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"limitry"
	"limitry/internal/serve"
)

// A ShedOption is a setting for [ShedUnary] or [ShedStream].
type ShedOption func(*serve.Shedding[Call])

// WithTenant selects each call's tenant with getTenant. Calls for which it returns false are one tenant.
func WithTenant(getTenant func(Call) (limitry.Key, bool)) ShedOption {
	return func(s *serve.Shedding[Call]) { s.Tenant = getTenant }
}

// WithPriority selects each call's priority with getPriority.
func WithPriority(getPriority func(Call) limitry.Priority) ShedOption {
	return func(s *serve.Shedding[Call]) { s.Priority = getPriority }
}

// WithoutShedding passes on each call for which skip returns true, without a permit.
func WithoutShedding(skip func(Call) bool) ShedOption {
	return func(s *serve.Shedding[Call]) { s.Skip = skip }
}

func applyShedOptions(shedder *limitry.LoadShedder, options []ShedOption) *serve.Shedding[Call] {
	shedding := &serve.Shedding[Call]{Shedder: shedder}
	for _, option := range options {
		option(shedding)
	}
	return shedding
}

// ShedUnary returns an interceptor that puts each call under shedder. A call that is shed ends with
// UNAVAILABLE, and the time until a retry is sent as by [Unary]. A call waits no longer than its
// deadline allows.
//
// A panic, a context that ends, and the codes that blame the server count as failures. A call with any
// other error is not measured. Chain this interceptor after any [Unary], which then refunds the tokens
// of a call that is shed.
func ShedUnary(shedder *limitry.LoadShedder, options ...ShedOption) grpc.UnaryServerInterceptor {
	shedding := applyShedOptions(shedder, options)
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		call := Call{ctx, info.FullMethod, request}
		if !shedding.NeedsPermit(ctx, call) {
			return handler(ctx, request)
		}
		ctx, permit, err := shedding.Acquire(ctx, call)
		if err != nil {
			return nil, convertShedError(ctx, err)
		}
		// This has an effect unless the call succeeds or is discarded.
		defer permit.Fail()
		response, err := handler(ctx, request)
		switch {
		case ctx.Err() != nil || isServerFailure(err):
		case err != nil:
			permit.Discard()
		default:
			permit.Release()
		}
		return response, err
	}
}

// ShedStream is [ShedUnary] for streams. Opening one waits in the queue and can be shed, but the stream
// then holds no permit, since its duration says nothing about the server.
func ShedStream(shedder *limitry.LoadShedder, options ...ShedOption) grpc.StreamServerInterceptor {
	shedding := applyShedOptions(shedder, options)
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		call := Call{stream.Context(), info.FullMethod, nil}
		if shedding.NeedsPermit(call.Context, call) {
			_, permit, err := shedding.Acquire(call.Context, call)
			if err != nil {
				return convertShedError(call.Context, err)
			}
			permit.Discard()
		}
		return handler(server, stream)
	}
}

func isServerFailure(err error) bool {
	switch status.Code(err) {
	case codes.Canceled, codes.Unknown, codes.DeadlineExceeded, codes.Internal, codes.Unavailable, codes.DataLoss:
		return !errors.As(err, new(refusalError))
	}
	return false
}

// convertShedError returns the error for a call for which Acquire has returned err.
func convertShedError(ctx context.Context, err error) error {
	if retryAfter, isShed := serve.GetRetryAfter(err); isShed {
		plain := status.New(codes.Unavailable, serve.OverloadedMessage)
		return refusalError{addRetryTime(ctx, plain, retryAfter, retryAfter.Milliseconds())}
	}
	return convertError(err)
}
