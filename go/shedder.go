package limitry

import (
	"context"
	"errors"
	"fmt"
	"time"

	"limitry/internal/native"
)

// A LoadShedder limits how many calls run at once, to the number that gives the most successes. It
// needs no settings, starts no goroutine, and follows the server as that changes.
//
// Calls beyond the limit wait in a queue, by priority and then fairly among tenants. A burst may wait
// for a second, or longer on a slow server. Under a lasting overload the excess is shed after about
// one latency, so that the calls that are served stay fast.
type LoadShedder struct{ raw *native.Shedder }

// LoadShedderSettings are the settings of a [LoadShedder]. It has none, so use the zero value.
type LoadShedderSettings struct{}

// NewLoadShedder returns a load shedder. Of the options, only [WithClock] applies.
func NewLoadShedder(_ LoadShedderSettings, options ...Option) (*LoadShedder, error) {
	settings, err := applyOptions(options)
	if err != nil {
		return nil, err
	}
	return &LoadShedder{native.NewShedder(settings.Clock)}, nil
}

// LoadShedder returns the load shedder called name, which the registry's metrics report from now on.
// It works whether or not the rules define it, and keeps its limit through reloads. If the registry is
// closed, or name is not UTF-8 or has a NUL byte, its calls fail with [ErrClosed].
func (r *Registry) LoadShedder(name string) *LoadShedder {
	if r == nil {
		return new(LoadShedder)
	}
	shedder, isKnown := r.shedders.Load(name)
	if !isKnown {
		raw, _ := r.raw.Shedder(name)
		shedder, _ = r.shedders.LoadOrStore(name, &LoadShedder{raw})
	}
	return shedder.(*LoadShedder)
}

// HasLoadShedder reports whether the rules now have the section [shedder.NAME] for name.
func (r *Registry) HasLoadShedder(name string) bool { return r.nativeHandle().HasShedder(name) }

// A Priority orders the calls that wait for a [LoadShedder]. The zero value is [PriorityNormal].
type Priority uint32

const (
	// PriorityNormal is the default.
	PriorityNormal Priority = native.PriorityNormal
	// PriorityHigh is served first. It is for calls such as health checks and payments.
	PriorityHigh Priority = native.PriorityHigh
	// PriorityLow is served last. It is for calls that can be repeated later, such as prefetches.
	PriorityLow Priority = native.PriorityLow
)

// A PermitRequest describes a call to a [LoadShedder]. The zero value is a valid request.
type PermitRequest struct {
	// Within a priority, the Tenant that has recently held permits for the least time is served first.
	Tenant   Key
	Priority Priority
}

// ErrOverloaded is for a call that a [LoadShedder] has shed. Such an error is an [*OverloadedError].
var ErrOverloaded = errors.New("limitry: the service is overloaded")

// An OverloadedError is the error of a call that was shed. It wraps [ErrOverloaded].
type OverloadedError struct {
	// RetryAfter is how long the client should wait before it retries.
	RetryAfter time.Duration
}

func (e *OverloadedError) Error() string {
	return fmt.Sprintf("%v; retry after %v", ErrOverloaded, e.RetryAfter)
}

// Unwrap returns [ErrOverloaded].
func (e *OverloadedError) Unwrap() error { return ErrOverloaded }

// A ShedderPermit lets one call run under a [LoadShedder]. End the call with one of its methods. Later
// calls of them do nothing, as do those on the permit of a call that was not admitted. A ShedderPermit
// must not be copied, or used by two goroutines at once.
type ShedderPermit struct{ raw native.ShedderPermit }

// Release ends the call as a success.
func (p *ShedderPermit) Release() { p.raw.Release(native.Success) }

// Fail ends a call that has used the server with no useful result: it failed, or its client has left.
func (p *ShedderPermit) Fail() { p.raw.Release(native.Failure) }

// Discard ends a call whose duration says nothing about the server, such as an invalid request.
func (p *ShedderPermit) Discard() { p.raw.Release(native.BadRequest) }

// Acquire returns the permit for one call, after any wait in the queue. The call does not wait so long
// that it would then miss ctx's deadline. The error wraps [ErrOverloaded] if the call is shed, and may
// also be that of ctx, [ErrKey], [ErrSettings] or [ErrClosed].
//
// Unless calls take under 100 µs, an admitted one yields the processor once. Requests that are waiting
// for the CPU thus reach the shedder, which could not see them otherwise.
func (s *LoadShedder) Acquire(ctx context.Context, request PermitRequest) (permit *ShedderPermit, err error) {
	// Acquire must be inlined, so that the permit can be on the caller's stack.
	permit = new(ShedderPermit)
	return permit, permit.acquire(ctx, s, &request)
}

func (p *ShedderPermit) acquire(ctx context.Context, shedder *LoadShedder, request *PermitRequest) error {
	switch {
	case shedder == nil || shedder.raw == nil:
		return ErrClosed
	case request.Priority > PriorityLow:
		return fmt.Errorf("%w: Priority is %d, expected PriorityNormal, PriorityHigh or PriorityLow", ErrSettings, request.Priority)
	case request.Tenant.raw.Kind == invalidKeyKind:
		return ErrKey
	}
	if err := ctx.Err(); err != nil || p.raw.TryAcquire(shedder.raw) {
		return err
	}
	retryAfter, err := p.raw.Acquire(ctx, shedder.raw, request.Tenant.raw, uint32(request.Priority))
	if retryAfter > 0 {
		return &OverloadedError{retryAfter}
	}
	return err
}

// A LoadShedderSnapshot is a [LoadShedder]'s state and counts at one moment.
type LoadShedderSnapshot struct {
	// Limit is the current limit on the calls in flight.
	Limit, InFlight, QueueLength int
	// BaselineLatency estimates a call's mean latency without overload. It is 0 at first.
	BaselineLatency time.Duration
	// The calls that have been admitted and shed since the shedder was created.
	AdmittedCount, ShedCount uint64
}

// Snapshot returns the current limit, the load and the counts.
func (s *LoadShedder) Snapshot() LoadShedderSnapshot {
	if s == nil {
		return LoadShedderSnapshot{}
	}
	return LoadShedderSnapshot(s.raw.Snapshot())
}
