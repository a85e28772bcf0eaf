package limitry

import (
	"context"
	"time"

	"limitry/internal/native"
)

// A Limiter is one limit, shared by every caller.
type Limiter struct{ raw *native.Limiter }

// NewLimiter returns a limiter with its full allowance.
func NewLimiter(rule Rule, options ...Option) (*Limiter, error) {
	raw, err := newNativeLimiter(rule, false, options)
	if err != nil {
		return nil, err
	}
	return &Limiter{raw}, nil
}

func (l *Limiter) nativeHandle() *native.Limiter {
	if l == nil {
		return nil
	}
	return l.raw
}

// Check consumes one token, if there is one.
func (l *Limiter) Check() Decision {
	return Decision{l.nativeHandle().TryRun(native.Check, native.Key{}, 1)}
}

// CheckN consumes cost tokens, or none.
func (l *Limiter) CheckN(cost uint64) Decision {
	return Decision{l.nativeHandle().TryRun(native.Check, native.Key{}, cost)}
}

// Admit is CheckN for an HTTP request. It sleeps for a leaky bucket's delay, and returns the values
// for the response's headers. Its error is that of ctx, [ErrClosed] or [ErrKey].
func (l *Limiter) Admit(ctx context.Context, cost uint64) (Decision, Headers, error) {
	return limitCalls{l.nativeHandle()}.Admit(ctx, Key{}, cost)
}

// Peek returns what Check would, but consumes nothing, so [Decision.Remaining] is the number of
// tokens available now.
func (l *Limiter) Peek() Decision { return l.PeekN(1) }

// PeekN returns what CheckN would, but consumes nothing.
func (l *Limiter) PeekN(cost uint64) Decision {
	return Decision{l.nativeHandle().TryRun(native.Peek, native.Key{}, cost)}
}

// TakeUpTo consumes the available tokens, up to maxCost, and returns their number. If there are
// none, the decision is the refusal for one token.
func (l *Limiter) TakeUpTo(maxCost uint64) (uint64, Decision) { return l.Claim(maxCost).takeUpTo() }

// Charge consumes amount tokens even if they are not available, for a cost that is known only
// afterwards. Later calls are refused until any debt is repaid.
func (l *Limiter) Charge(amount uint64) Decision { return l.Claim(amount).runOperation(native.Charge) }

// Refund returns up to amount of the tokens in use. A sliding window refunds only from the last
// slice that was used.
func (l *Limiter) Refund(amount uint64) { l.Claim(amount).runOperation(native.Refund) }

// Reset restores the full allowance, and clears any debt.
func (l *Limiter) Reset() { l.Claim(0).runOperation(native.Reset) }

// Reserve reserves cost tokens for the earliest time at which they are available, if that is within
// maxWait. For a leaky bucket, maxWait replaces the queue's length. A sliding window, or a limiter
// with several rules, reserves no future tokens: it admits now or refuses.
func (l *Limiter) Reserve(cost uint64, maxWait time.Duration) *Reservation {
	reservation := new(Reservation)
	reservation.reserve(l.nativeHandle(), Key{}, cost, maxWait)
	return reservation
}

// Wait is WaitN for one token.
func (l *Limiter) Wait(ctx context.Context) error { return l.WaitN(ctx, 1) }

// WaitN reserves cost tokens and sleeps until they are available. Waiters are served in call order,
// except by a sliding window, whose waiters retry. If ctx ends first, the reservation is cancelled.
// If the wait would end after ctx's deadline, WaitN returns [ErrDeadline] immediately and consumes
// nothing.
func (l *Limiter) WaitN(ctx context.Context, cost uint64) error {
	return limitCalls{l.nativeHandle()}.WaitN(ctx, Key{}, cost)
}

// Claim returns a request for cost tokens, for [CheckAll].
func (l *Limiter) Claim(cost uint64) Claim {
	return Claim{native.Claim{Limiter: l.nativeHandle(), Tokens: cost}}
}

// SetRule replaces each rule with another of the same algorithm, and is safe during calls. Usage,
// debt and reservations carry over. Lowering a limit and raising it again grants no tokens.
func (l *Limiter) SetRule(rule Rule) error { return l.nativeHandle().SetRule(string(rule), false) }

// Close makes every later call refuse. It is optional, may race with any call, and returns nil.
func (l *Limiter) Close() error {
	l.nativeHandle().Close()
	return nil
}
