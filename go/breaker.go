package limitry

import (
	"cmp"
	"context"
	"errors"
	"time"

	"limitry/internal/native"
)

// BreakerSettings control when a breaker opens and closes. Start from [DefaultGuardSettings].
type BreakerSettings struct {
	// Window is the period over which calls are counted: 10 s by default, and at least 100 ms.
	Window time.Duration
	// The breaker opens when the window has MinCalls calls, 20 by default, and ErrorPercent percent
	// of them, 50 by default, are errors. With fewer calls, it opens after MinCalls consecutive
	// errors, however far apart.
	MinCalls, ErrorPercent int
	// The breaker also opens when SlowPercent percent of calls, 100 by default, take SlowCall or
	// longer. If SlowCall is 0, the default, no call is slow.
	SlowCall    time.Duration
	SlowPercent int
	// OpenTime is how long the breaker stays open: 5 s by default, and at least 1 ms.
	OpenTime time.Duration
	// Probes is the number of trial calls after OpenTime, which must all succeed: 1 by default, and
	// at most 1,000.
	Probes int
	// ForceOpen refuses every call, and overrides ForceClosed, which admits and counts every call.
	ForceOpen, ForceClosed bool
}

// A Breaker is a circuit breaker with no bulkhead and no timeout.
type Breaker struct{ raw *native.GuardHandle }

func (b *Breaker) nativeHandle() *native.GuardHandle {
	if b == nil {
		return nil
	}
	return b.raw
}

func newGuardHandle(settings native.Settings, isGuard bool, options []Option) (*native.GuardHandle, error) {
	nativeOptions, err := applyOptions(options)
	if err != nil {
		return nil, err
	}
	return native.NewGuardHandle(settings, isGuard, nativeOptions)
}

// NewBreaker returns a closed breaker.
func NewBreaker(settings BreakerSettings, options ...Option) (*Breaker, error) {
	raw, err := newGuardHandle(native.Settings{Breaker: native.BreakerSettings(settings)}, false, options)
	if err != nil {
		return nil, err
	}
	return &Breaker{raw}, nil
}

// Do runs work on this goroutine and returns its error, or returns [ErrOpen]. A [BadRequest],
// [context.Canceled] and the error of a refused wait, such as [ErrDeadline], count as neither a
// success nor a failure. A panic counts as a failure, and propagates.
func (b *Breaker) Do(work func() error) error {
	return runWithPermit(context.Background(), b.nativeHandle(), work)
}

// DoContext is [Breaker.Do] for work that observes ctx. An error after ctx's deadline counts only
// if work had run far longer than a healthy call does, so callers with short deadlines cannot open
// the breaker.
func (b *Breaker) DoContext(ctx context.Context, work func(context.Context) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return runWithPermit(ctx, b.nativeHandle(), func() error { return work(ctx) })
}

// State returns the breaker's current state.
func (b *Breaker) State() BreakerState {
	_, state := b.nativeHandle().BreakerStatus()
	return BreakerState(state)
}

// Settings returns the current settings.
func (b *Breaker) Settings() BreakerSettings {
	settings, _ := b.nativeHandle().BreakerStatus()
	return BreakerSettings(settings)
}

// SetSettings replaces the settings, and is safe during calls. On an error, nothing changes.
func (b *Breaker) SetSettings(settings BreakerSettings) error {
	return b.nativeHandle().SetSettings(native.Settings{Breaker: native.BreakerSettings(settings)})
}

// A Bulkhead is a semaphore that refuses instead of waiting, and can be resized while in use.
type Bulkhead struct{ raw *native.GuardHandle }

func (b *Bulkhead) nativeHandle() *native.GuardHandle {
	if b == nil {
		return nil
	}
	return b.raw
}

// NewBulkhead returns a bulkhead with size permits. With fewer than 1, it refuses every call.
func NewBulkhead(size int) *Bulkhead { return &Bulkhead{native.NewBulkhead(size)} }

// Do runs work on this goroutine and returns its error, or returns [ErrRejected].
func (b *Bulkhead) Do(work func() error) error {
	return runWithPermit(context.Background(), b.nativeHandle(), work)
}

// Resize sets the number of permits to size. After a reduction, no call is admitted until fewer
// than size are in flight.
func (b *Bulkhead) Resize(size int) { b.nativeHandle().Resize(size) }

// InFlight returns the number of permits in use.
func (b *Bulkhead) InFlight() int { return b.nativeHandle().InFlight() }

// runWithPermit runs work under a permit from a breaker or a bulkhead, and records its outcome.
func runWithPermit(caller context.Context, guard *native.GuardHandle, work func() error) error {
	var permit native.Permit
	if isAdmitted, refusalOutcome, _ := permit.Enter(guard, native.None); !isAdmitted {
		return errorForOutcome(Outcome(refusalOutcome))
	}
	outcome := Failure
	defer func() { permit.Finish(uint32(outcome), false) }()
	err := work()
	outcome = classifyError(err)
	if outcome == Failure && errors.Is(err, context.Canceled) {
		outcome = Cancelled
	} else if outcome == Failure {
		outcome = cmp.Or(classifyContextEnd(caller, nil), Failure)
	}
	return err
}
