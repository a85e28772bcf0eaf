package limitry

import (
	"context"
	"time"

	"limitry/internal/native"
)

// A promoted method panics on a nil pointer, so Limit redeclares the methods of limitCalls. On a
// nil Limit they fail with ErrClosed, as those of the other limiters do. CheckN and Admit do not
// delegate, because a wrapper is too large to be inlined and would add a call to the fast path.

func (l *Limit) nativeHandle() *native.Limiter {
	if l == nil {
		return nil
	}
	return l.raw
}

// Check is [SharedLimiter.Check].
func (l *Limit) Check(ctx context.Context, key Key) (Decision, error) {
	return l.CheckN(ctx, key, 1)
}

// CheckN is [SharedLimiter.CheckN].
func (l *Limit) CheckN(ctx context.Context, key Key, cost uint64) (Decision, error) {
	if ctx.Err() == nil {
		if fastDecision := l.nativeHandle().TryRun(native.Check, key.raw, cost); fastDecision.Verdict != native.Invalid {
			return Decision{fastDecision}, nil
		}
	}
	result, err := l.nativeHandle().RunQuery(ctx, native.Check, key.raw, cost, 0)
	return convertResult(result, key, err)
}

// Enter is [SharedLimiter.Enter].
func (l *Limit) Enter(ctx context.Context, key Key, cost uint64) (permit *Permit, err error) {
	// Enter must be inlined, so that the permit can be on the caller's stack.
	permit = new(Permit)
	return permit, permit.enter(ctx, l.nativeHandle(), key, cost)
}

// Reserve is [SharedLimiter.Reserve].
func (l *Limit) Reserve(
	ctx context.Context, key Key, cost uint64, maxWait time.Duration,
) (reservation *Reservation, err error) {
	// Reserve must be inlined, so that the reservation can be on the caller's stack.
	reservation = new(Reservation)
	return reservation, reservation.reserveShared(ctx, l.nativeHandle(), key, cost, maxWait)
}

// Admit is [SharedLimiter.Admit].
func (l *Limit) Admit(
	ctx context.Context, key Key, cost uint64,
) (decision Decision, headers Headers, err error) {
	decision.raw = tryAdmit(ctx, l.nativeHandle(), key, cost, &headers)
	if decision.raw.Verdict != native.Invalid {
		return decision, headers, nil
	}
	result, err := l.nativeHandle().RunQuery(ctx, native.Admit, key.raw, cost, 0)
	decision, err = convertResult(result, key, err)
	return decision, convertHeaders(result), err
}

// Peek is [SharedLimiter.Peek].
func (l *Limit) Peek(ctx context.Context, key Key) (Decision, error) {
	return limitCalls{l.nativeHandle()}.Peek(ctx, key)
}

// PeekN is [SharedLimiter.PeekN].
func (l *Limit) PeekN(ctx context.Context, key Key, cost uint64) (Decision, error) {
	return limitCalls{l.nativeHandle()}.PeekN(ctx, key, cost)
}

// Wait is [SharedLimiter.Wait].
func (l *Limit) Wait(ctx context.Context, key Key) error {
	return limitCalls{l.nativeHandle()}.Wait(ctx, key)
}

// WaitN is [SharedLimiter.WaitN].
func (l *Limit) WaitN(ctx context.Context, key Key, cost uint64) error {
	return limitCalls{l.nativeHandle()}.WaitN(ctx, key, cost)
}

// Refund is [SharedLimiter.Refund].
func (l *Limit) Refund(ctx context.Context, key Key, amount uint64) (Decision, error) {
	return limitCalls{l.nativeHandle()}.Refund(ctx, key, amount)
}

// Reset is [SharedLimiter.Reset].
func (l *Limit) Reset(ctx context.Context, key Key) (Decision, error) {
	return limitCalls{l.nativeHandle()}.Reset(ctx, key)
}

// TakeUpTo is [SharedLimiter.TakeUpTo].
func (l *Limit) TakeUpTo(ctx context.Context, key Key, maxCost uint64) (uint64, Decision, error) {
	return limitCalls{l.nativeHandle()}.TakeUpTo(ctx, key, maxCost)
}

// Charge is [SharedLimiter.Charge].
func (l *Limit) Charge(ctx context.Context, key Key, amount uint64) (Decision, error) {
	return limitCalls{l.nativeHandle()}.Charge(ctx, key, amount)
}

// Claim is [SharedLimiter.Claim].
func (l *Limit) Claim(key Key, cost uint64) Claim {
	return limitCalls{l.nativeHandle()}.Claim(key, cost)
}

// CheckBatch is [SharedLimiter.CheckBatch].
func (l *Limit) CheckBatch(ctx context.Context, dst []Decision, keys []Key) ([]Decision, error) {
	return limitCalls{l.nativeHandle()}.CheckBatch(ctx, dst, keys)
}

// CheckBatchN is [SharedLimiter.CheckBatchN].
func (l *Limit) CheckBatchN(
	ctx context.Context, dst []Decision, keys []Key, costs []uint64,
) ([]Decision, error) {
	return limitCalls{l.nativeHandle()}.CheckBatchN(ctx, dst, keys, costs)
}
