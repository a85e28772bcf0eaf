package limitry

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"limitry/internal/native"
)

// A Reservation is tokens reserved for a scheduled time, or a refusal. If it is neither settled nor
// cancelled, its tokens stay consumed.
type Reservation struct {
	decision Decision
	// hasEnded is atomic because a mutex would move every reservation to the heap.
	hasEnded atomic.Bool
	raw      native.Reservation
}

// reserve is for a limiter that is not shared or named. Inlining it would make its callers too large to be inlined.
//
//go:noinline
func (r *Reservation) reserve(limiter *native.Limiter, key Key, cost uint64, maxWait time.Duration) {
	r.decision.raw = r.raw.ReserveLocal(limiter, key.raw, cost, maxWait)
}

// reserveShared is for a shared or a named limit.
func (r *Reservation) reserveShared(
	ctx context.Context, limiter *native.Limiter, key Key, cost uint64, maxWait time.Duration,
) (err error) {
	r.decision.raw, err = r.raw.Reserve(ctx, limiter, key.raw, cost, maxWait)
	if err == nil && r.decision.raw.Verdict == native.Invalid {
		return errorForVerdict(r.decision.raw, key)
	}
	return err
}

// Decision returns whether the tokens were reserved, and the delay as of the time of the
// reservation.
func (r *Reservation) Decision() Decision { return r.decision }

// Cancel refunds a reservation that will not be used, unless its window has passed. If later
// reservations are queued behind it, its tokens are freed once they are cancelled too. A second
// call does nothing.
func (r *Reservation) Cancel() { r.Settle(0) }

// Settle ends a reservation at actualCost. Tokens reserved beyond that are refunded in full, unless
// the key has been reset or their window has expired. Any excess cost becomes debt. Settle does not
// wait for Redis, and does nothing after a Settle or a Cancel.
func (r *Reservation) Settle(actualCost uint64) {
	if !r.hasEnded.Swap(true) {
		r.raw.Settle(actualCost)
	}
}

// timeLeft returns the time until ctx's deadline, or the maximum Duration if it has none.
func timeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline)
	}
	return math.MaxInt64
}

// errorForVerdict returns the error of a wait for key that ended with decision, or nil for an
// admission.
func errorForVerdict(decision native.Decision, key Key) error {
	switch Verdict(decision.Verdict) {
	case Allow, Delay:
		return nil
	case Deny:
		return ErrDeadline
	case Never:
		return ErrNever
	case Full:
		return ErrFull
	}
	if key.raw.Kind == invalidKeyKind {
		return ErrKey
	}
	return ErrClosed
}
