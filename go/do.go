package limitry

import (
	"cmp"
	"context"
	"errors"
	"math"
	"runtime/debug"
	"time"

	"limitry/internal/native"
)

// Do runs work under guard, on a new goroutine unless the guard is inline. At the timeout, the
// work's context is cancelled and Do stops waiting. The work keeps its permit until it returns.
//
// After a success the timeout is removed, and the work's context ends only when ctx does. So work
// may return a value that still needs the context, such as an HTTP response whose body has not been
// read.
//
// After a failure, a panic, a timeout or a refusal, Do returns the result of fallback. If fallback
// is nil, gets no permit or fails too, the error is a [GuardError]. The fallback also runs if work
// returns the error of a refused wait, such as [ErrDeadline], but that does not count against the
// breaker.
//
// A [BadRequest], and the error of ctx itself, are returned with no fallback. They do not count
// against the breaker, except that ctx's deadline counts as a timeout if work had run far longer
// than a healthy call does.
func Do[T any](
	ctx context.Context,
	guard *Guard,
	work func(context.Context) (T, error), fallback func(ctx context.Context, cause error) (T, error),
) (T, error) {
	var zero T
	if err := ctx.Err(); err != nil {
		return zero, err
	}
	value, outcome, err := runUnderGuard(ctx, guard, nil, guard != nil && guard.inline.Load(), work)
	reason := outcome
	switch {
	case outcome == Success:
		return value, nil
	case outcome == Cancelled && isLimitRefusal(err) && ctx.Err() == nil:
		reason = Rejected
	case outcome == WasBadRequest, outcome == Cancelled, outcome == callerDeadline, outcome == native.None:
		return zero, err
	}
	failure := &GuardError{Outcome: outcome, Cause: err}
	if fallback == nil {
		return zero, failure
	}
	var fallbackAttempt attempt[T]
	if isAdmitted, cause, _ := fallbackAttempt.permit.Enter(guard.raw, uint32(reason)); !isAdmitted {
		failure.Fallback = errorForOutcome(Outcome(cause))
		return zero, failure
	}
	fallbackAttempt.run(ctx, nil, func(ctx context.Context) (T, error) { return fallback(ctx, failure) })
	if fallbackAttempt.err != nil {
		return zero, &GuardError{outcome, err, fallbackAttempt.err}
	}
	return fallbackAttempt.value, nil
}

// errFailedResult marks a result that counts as a failure, but is still returned to the caller.
var errFailedResult = errors.New("limitry: the result counts as a failure")

// Run is [Do] on the caller's goroutine, with no fallback, for work whose result can count as a
// failure and still be useful, such as an HTTP response with a 5xx status. In that case the error
// is nil, and the work's context stays open as after a success. Any other error is that of work,
// [ErrTimeout], [ErrRejected] or [ErrOpen].
func (g *Guard) Run(ctx context.Context, work func(context.Context) (isFailure bool, err error)) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return g.runInline(ctx, nil, work)
}

// runInline implements Run. outgoing is the admission of an outgoing call, or nil.
func (g *Guard) runInline(
	ctx context.Context,
	outgoing *Admission,
	work func(context.Context) (isFailure bool, err error),
) error {
	_, _, err := runUnderGuard(ctx, g, outgoing, true, func(ctx context.Context) (zero struct{}, _ error) {
		isFailure, err := work(ctx)
		if isFailure && err == nil {
			err = errFailedResult
		}
		return zero, err
	})
	if err == errFailedResult {
		return nil
	}
	return err
}

// An attempt is one run of work or of a fallback.
type attempt[T any] struct {
	permit  native.Permit
	context workContext
	value   T
	err     error
	// reported is how the run ended, and recorded is the outcome that the guard counted. recorded
	// is zero if the caller stopped waiting first.
	reported, recorded Outcome
}

// classifyContextEnd returns the outcome that has ended the work's context, or zero. timeoutCtx is
// nil if there is no timeout. The deadline is checked too, because work that uses the deadline
// directly can fail before the context's timer fires.
func classifyContextEnd(caller context.Context, timeoutCtx *workContext) Outcome {
	ctx := caller
	if timeoutCtx != nil {
		ctx = timeoutCtx
	}
	err := ctx.Err()
	deadline, hasDeadline := ctx.Deadline()
	switch {
	case err == nil && (!hasDeadline || time.Until(deadline) > 0):
		return 0
	case err == context.Canceled || !hasDeadline:
		return Cancelled
	case timeoutCtx == nil || deadline.Before(timeoutCtx.deadline):
		return callerDeadline
	}
	return Timeout
}

// run calls work, recovers any panic, and records the outcome on the attempt's permit. timeoutCtx
// is nil if there is no timeout.
func (a *attempt[T]) run(
	caller context.Context, timeoutCtx *workContext, work func(context.Context) (T, error),
) {
	hasReturned := false
	defer func() {
		if !hasReturned {
			a.err = &PanicError{recover(), debug.Stack()}
		}
		a.reported = classifyError(a.err)
		switch {
		case a.err == errFailedResult:
			if timeoutCtx != nil && timeoutCtx.disableTimeout() {
				a.reported = Timeout
			}
		case a.reported == Failure && hasReturned:
			a.reported = cmp.Or(classifyContextEnd(caller, timeoutCtx), Failure)
		case a.reported == Success && timeoutCtx != nil && timeoutCtx.disableTimeout():
			a.reported = Timeout
		}
		a.recorded = Outcome(a.permit.Finish(uint32(a.reported), false))
	}()
	if timeoutCtx != nil {
		a.value, a.err = work(timeoutCtx)
	} else {
		a.value, a.err = work(caller)
	}
	hasReturned = true
}

// runUnderGuard runs work under guard, with no fallback. If the caller's deadline ended the call,
// outcome is callerDeadline, whatever the guard recorded. outgoing is nil unless the call has
// waited for its permit.
func runUnderGuard[T any](
	caller context.Context,
	guard *Guard,
	outgoing *Admission,
	isInline bool,
	work func(context.Context) (T, error),
) (value T, outcome Outcome, err error) {
	a := new(attempt[T])
	var isAdmitted bool
	var cause uint32
	var timeLeft time.Duration
	if outgoing == nil {
		isAdmitted, cause, timeLeft = a.permit.Enter(guard.nativeHandle(), native.None)
	} else {
		isAdmitted, cause, timeLeft = a.permit.EnterOutgoing(guard.nativeHandle(), &outgoing.raw)
	}
	if !isAdmitted {
		return value, Outcome(cause), errorForOutcome(Outcome(cause))
	}
	var timeoutCtx *workContext
	if timeLeft != math.MaxInt64 {
		timeoutCtx = &a.context
		timeoutCtx.caller = caller
		timeoutCtx.deadline = time.Now().Add(timeLeft)
		timeoutCtx.isWatched = !isInline
		timeoutCtx.isLazy = isInline && caller.Done() == nil
		if isInline && !timeoutCtx.isLazy {
			defer time.AfterFunc(timeLeft, timeoutCtx.expire).Stop()
		}
		defer func() {
			if outcome == Success || err == errFailedResult {
				timeoutCtx.removeTimeout()
			} else {
				timeoutCtx.end(cmp.Or(caller.Err(), context.Canceled))
			}
		}()
	}
	if isInline {
		a.run(caller, timeoutCtx, work)
	} else if outcome, err := a.runOnGoroutine(caller, timeoutCtx, timeLeft, work); outcome != 0 {
		return value, outcome, err
	}
	switch {
	case a.reported == callerDeadline:
		return value, callerDeadline, a.err
	case a.recorded == Timeout:
		return value, Timeout, ErrTimeout
	}
	return a.value, a.recorded, a.err
}

// runOnGoroutine runs work on a new goroutine. The outcome is zero unless it stopped waiting for
// work.
func (a *attempt[T]) runOnGoroutine(
	caller context.Context,
	timeoutCtx *workContext,
	timeLeft time.Duration,
	work func(context.Context) (T, error),
) (Outcome, error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		a.run(caller, timeoutCtx, work)
	}()
	var timeout <-chan time.Time
	if timeoutCtx != nil {
		timer := time.NewTimer(timeLeft)
		defer timer.Stop()
		timeout = timer.C
	}
	select {
	case <-done:
		return 0, nil
	case <-caller.Done():
	case <-timeout:
		timeoutCtx.expire()
	}
	cause := classifyContextEnd(caller, timeoutCtx)
	recorded := Outcome(a.permit.Finish(uint32(cause), true))
	switch {
	case recorded == native.None:
		// The work's outcome was recorded first, so its goroutine is about to finish.
		<-done
		return 0, nil
	case cause == Timeout:
		return Timeout, ErrTimeout
	}
	return cause, cmp.Or(caller.Err(), context.DeadlineExceeded)
}

// A Pending is a call that was started with [Submit].
type Pending[T any] struct {
	done  chan struct{}
	value T
	err   error
}

// Submit runs [Do] on another goroutine. Cancel ctx to abandon the call.
func Submit[T any](
	ctx context.Context,
	guard *Guard,
	work func(context.Context) (T, error), fallback func(ctx context.Context, cause error) (T, error),
) *Pending[T] {
	p := &Pending[T]{done: make(chan struct{}), err: &PanicError{}}
	go func() {
		defer close(p.done)
		p.value, p.err = Do(ctx, guard, work, fallback)
	}()
	return p
}

// Done returns a channel that is closed when the call, and any fallback, has ended.
func (p *Pending[T]) Done() <-chan struct{} { return p.done }

// Collect waits for the call to end, and returns the results of [Do].
func (p *Pending[T]) Collect() (T, error) {
	<-p.done
	return p.value, p.err
}
