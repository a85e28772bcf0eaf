package limitry

import (
	"context"

	"limitry/internal/native"
)

// RunOutgoing is [Guard.Run] for a call that waits, in order of arrival, for a permit in the
// guard's bulkhead and then for the limit of request. The HTTP transport is built on it, and it
// suits any other protocol. If guard or request.Limit is nil, that step is skipped. A waiting
// goroutine holds no thread.
//
// Each host has its own breaker and bulkhead, with the guard's settings. The empty host selects the
// guard's own, which [Do] uses. The wait does not count toward the guard's timeout. It ends
// immediately with [ErrOpen] if the breaker is open or opens, and with [ErrDeadline] if the limit
// cannot admit the call before ctx's deadline. Under a guard, the wait ends before that deadline by
// up to twice the host's mean latency, which leaves time for work. If work does not run, nothing is
// consumed.
//
// The admission is never nil. If the error is nil, the admission counts against any in-flight rule
// until it is released.
func RunOutgoing(
	ctx context.Context,
	guard *Guard,
	host string,
	request Request,
	work func(context.Context) (isFailure bool, err error),
) (admission *Admission, err error) {
	admission = new(Admission)
	if err := ctx.Err(); err != nil {
		return admission, err
	}
	// The deferred release also covers a panic and runtime.Goexit.
	hasSucceeded := false
	defer func() {
		if !hasSucceeded {
			admission.Release()
		}
	}()
	if guard != nil {
		err = admission.runGuarded(ctx, guard, host, request, work)
	} else {
		if request.Limit != nil {
			admission, err = request.Limit.WaitToEnter(ctx, request.Key, request.Cost)
		}
		if err == nil {
			_, err = work(ctx)
		}
	}
	hasSucceeded = err == nil
	return admission, err
}

// runGuarded implements [RunOutgoing] for a guard that is not nil.
func (a *Admission) runGuarded(
	ctx context.Context,
	guard *Guard,
	host string,
	request Request,
	work func(context.Context) (isFailure bool, err error),
) error {
	var claim *native.Claim
	if request.Limit != nil {
		claim = &native.Claim{Limiter: request.Limit.raw, Key: request.Key.raw, Tokens: request.Cost}
	}
	result, mustEnter, err := a.raw.WaitForGuard(ctx, guard.raw, host, claim, timeLeft(ctx))
	if err != nil {
		return err
	}
	if !mustEnter {
		return ErrKey
	}
	a.decision.raw = result.Decision
	err = guard.runInline(ctx, a, work)
	if result.Allowed() || err == ErrOpen {
		return err
	}
	// The limit has denied the call, or the bulkhead had no permit in time.
	return errorForVerdict(result.Decision, request.Key)
}
