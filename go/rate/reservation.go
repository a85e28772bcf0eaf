package rate

import (
	"context"
	"fmt"
	"time"

	"limitry/internal/native"
)

// A Reservation is tokens that were reserved for a time, or a refusal.
type Reservation struct {
	ok            bool
	scheduledTime time.Time
	// state is nil if there is nothing to cancel. Copies of a Reservation share it.
	state *reservationState
}

type reservationState struct {
	lim *Limiter
	// bucket is the limit and burst under which the tokens were reserved.
	bucket *bucket
	tokens uint64
	raw    native.Reservation
}

// Reserve reserves one token.
func (lim *Limiter) Reserve() *Reservation { return lim.reserve(nil, 1, InfDuration) }

// ReserveN reserves n tokens for the earliest time, from t on, at which they are available. The
// reservation is not OK if n is above the burst. A negative n refunds tokens.
func (lim *Limiter) ReserveN(t time.Time, n int) *Reservation { return lim.reserve(&t, n, InfDuration) }

func (lim *Limiter) reserve(t *time.Time, n int, maxWait time.Duration) *Reservation {
	r := &Reservation{ok: true}
	if t != nil {
		r.scheduledTime = *t
	}
	if lim.currentBucket().limit == Inf {
		return r
	}
	if lim.wouldRefuse(t, n, maxWait) {
		return &Reservation{}
	}
	e := lim.getEngineAt(t).markDecided()
	if n < 0 {
		e.newClaim(-uint64(n)).Run(native.Refund)
	}
	r.state = &reservationState{lim: lim, bucket: lim.currentBucket(), tokens: uint64(max(n, 0))}
	if maxWait != InfDuration {
		// The limiter's clock is ahead of the system clock if a caller passed a time in the future.
		maxWait -= max(time.Until(e.currentTime()), 0)
	}
	decision := r.state.raw.ReserveLocal(&e.Limiter, native.Key{}, r.state.tokens, maxWait)
	r.ok = decision.Allowed()
	if t == nil || decision.Wait > 0 {
		r.scheduledTime = e.currentTime().Add(decision.Wait)
	}
	if decision.Verdict == native.Delay {
		e.lastDelayed.Store(r.state)
	}
	return r
}

// wouldRefuse predicts a refusal of n tokens, so that a refused call does not advance the clock to
// t, or to now if t is nil.
func (lim *Limiter) wouldRefuse(t *time.Time, n int, maxWait time.Duration) bool {
	if lim.currentBucket().isTooSmallFor(n) {
		return true
	}
	e := lim.getEngine(t)
	if n < 0 || (t == nil && !e.usesCallerTimes()) {
		return false
	}
	from := time.Now()
	if t != nil {
		from = *t
	}
	start := e.toEngineTime(from)
	return e.Limiter.RefusesAt(uint64(n), &e.Clock, start+min(maxWait, InfDuration-start))
}

// OK reports whether the tokens were reserved.
func (r *Reservation) OK() bool { return r.ok }

// Delay returns how long from now the holder must wait.
func (r *Reservation) Delay() time.Duration { return r.DelayFrom(time.Now()) }

// DelayFrom returns how long from t the holder must wait, or InfDuration if it is not OK.
func (r *Reservation) DelayFrom(t time.Time) time.Duration {
	if r.ok {
		return max(r.scheduledTime.Sub(t), 0)
	}
	return InfDuration
}

// Cancel refunds the tokens as far as possible, unless their scheduled time has passed.
func (r *Reservation) Cancel() { r.cancel(time.Now(), nil) }

// CancelAt is Cancel at time t.
func (r *Reservation) CancelAt(t time.Time) { r.cancel(t, &t) }

func (r *Reservation) cancel(now time.Time, callerTime *time.Time) {
	if !r.ok || r.state == nil || now.After(r.scheduledTime) {
		return
	}
	state := r.state
	e := state.lim.getEngineAt(callerTime)
	state.lim.changeMutex.Lock()
	defer state.lim.changeMutex.Unlock()
	isLast := e.lastDelayed.CompareAndSwap(state, nil)
	if state.lim.currentBucket().formatRule() == state.bucket.formatRule() {
		state.raw.Settle(0)
	} else if isLast && now.Before(r.scheduledTime) {
		// A settlement refunds nothing if the rule's period has changed, so the newest reservation
		// is refunded directly.
		e.newClaim(state.tokens).Run(native.Refund)
		state.raw = native.Reservation{}
	}
}

// Wait is WaitN for one token.
func (lim *Limiter) Wait(ctx context.Context) (err error) { return lim.WaitN(ctx, 1) }

// WaitN sleeps until n tokens are available. It fails immediately, and consumes nothing, if n is
// above the burst, ctx has ended, or the wait would end after its deadline. The two error messages
// are those of x/time/rate, because programs match on them.
func (lim *Limiter) WaitN(ctx context.Context, n int) (err error) {
	b := lim.currentBucket()
	if n > b.burst && b.limit != Inf {
		return native.RefusalError{Message: fmt.Sprintf("rate: Wait(n=%d) exceeds limiter's burst %d", n, b.burst)}
	}
	if err := ctx.Err(); err != nil || b.limit == Inf {
		return err
	}
	if n >= 0 && lim.allowNow(n) {
		return nil
	}
	maxWait := InfDuration
	if deadline, ok := ctx.Deadline(); ok {
		maxWait = time.Until(deadline)
	}
	r := lim.reserve(nil, n, maxWait)
	if !r.ok {
		return native.RefusalError{Message: fmt.Sprintf("rate: Wait(n=%d) would exceed context deadline", n)}
	}
	select {
	case <-time.After(r.Delay()):
		return nil
	case <-ctx.Done():
		r.Cancel()
		return ctx.Err()
	}
}
