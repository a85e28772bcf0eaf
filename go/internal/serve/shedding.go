package serve

import (
	"context"
	"errors"
	"time"

	"limitry"
)

// OverloadedMessage is the message of a gRPC or Connect call that is shed.
const OverloadedMessage = "the service is overloaded"

// Shedding has a load shedder, and the functions that read a request of type R for it. Each function
// may be nil.
type Shedding[R any] struct {
	Shedder  *limitry.LoadShedder
	Tenant   func(R) (limitry.Key, bool)
	Priority func(R) limitry.Priority
	Skip     func(R) bool
}

// permitMarker is the key of a context value that marks a request as holding a permit of the shedder.
// A second permit of the same shedder could wait for the first.
type permitMarker struct{ shedder *limitry.LoadShedder }

// NeedsPermit reports whether request, whose context is ctx, must acquire a permit.
func (s *Shedding[R]) NeedsPermit(ctx context.Context, request R) bool {
	return ctx.Value(permitMarker{s.Shedder}) == nil && (s.Skip == nil || !s.Skip(request))
}

// Acquire waits for the permit of request. It returns the context for the handler.
func (s *Shedding[R]) Acquire(ctx context.Context, request R) (context.Context, *limitry.ShedderPermit, error) {
	var permitRequest limitry.PermitRequest
	if s.Tenant != nil {
		if tenant, hasTenant := s.Tenant(request); hasTenant {
			permitRequest.Tenant = tenant
		}
	}
	if s.Priority != nil {
		permitRequest.Priority = s.Priority(request)
	}
	permit, err := s.Shedder.Acquire(ctx, permitRequest)
	if err != nil {
		return ctx, permit, err
	}
	return context.WithValue(ctx, permitMarker{s.Shedder}, true), permit, nil
}

// GetRetryAfter returns the time until a retry, if err is that of a call that was shed.
func GetRetryAfter(err error) (retryAfter time.Duration, isShed bool) {
	overloaded, isShed := errors.AsType[*limitry.OverloadedError](err)
	if !isShed {
		return 0, false
	}
	return overloaded.RetryAfter, true
}
