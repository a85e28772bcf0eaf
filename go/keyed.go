package limitry

import (
	"context"
	"time"

	"limitry/internal/native"
)

// A KeyedLimiter applies one or more rules to each key separately. The calls themselves reclaim
// idle keys, whose allowance is full, and no goroutine is started.
type KeyedLimiter struct{ raw *native.Limiter }

// NewKeyedLimiter returns a limiter with no keys.
func NewKeyedLimiter(rule Rule, options ...Option) (*KeyedLimiter, error) {
	raw, err := newNativeLimiter(rule, true, options)
	if err != nil {
		return nil, err
	}
	return &KeyedLimiter{raw}, nil
}

func (l *KeyedLimiter) nativeHandle() *native.Limiter {
	if l == nil {
		return nil
	}
	return l.raw
}

// Check consumes one of the key's tokens, if it has one.
func (l *KeyedLimiter) Check(key Key) Decision {
	return Decision{l.nativeHandle().TryRun(native.Check, key.raw, 1)}
}

// CheckN consumes cost of the key's tokens, or none.
func (l *KeyedLimiter) CheckN(key Key, cost uint64) Decision {
	return Decision{l.nativeHandle().TryRun(native.Check, key.raw, cost)}
}

// CheckBatch checks each of keys in order, including duplicates, and appends the decisions to dst.
// It makes one native call for every 32 keys, and allocates nothing if dst has enough capacity.
func (l *KeyedLimiter) CheckBatch(dst []Decision, keys []Key) []Decision {
	return l.CheckBatchN(dst, keys, nil)
}

// CheckBatchN is CheckBatch with a cost for each key. Keys past the end of costs cost 1.
func (l *KeyedLimiter) CheckBatchN(dst []Decision, keys []Key, costs []uint64) []Decision {
	dst, _ = checkBatch(l.nativeHandle(), dst, keys, costs)
	return dst
}

// Admit is [Limiter.Admit] for one key.
func (l *KeyedLimiter) Admit(ctx context.Context, key Key, cost uint64) (Decision, Headers, error) {
	return limitCalls{l.nativeHandle()}.Admit(ctx, key, cost)
}

// Peek is [Limiter.Peek] for one key. It stores nothing.
func (l *KeyedLimiter) Peek(key Key) Decision { return l.PeekN(key, 1) }

// PeekN is [Limiter.PeekN] for one key. It stores nothing.
func (l *KeyedLimiter) PeekN(key Key, cost uint64) Decision {
	return Decision{l.nativeHandle().TryRun(native.Peek, key.raw, cost)}
}

// TakeUpTo is [Limiter.TakeUpTo] for one key.
func (l *KeyedLimiter) TakeUpTo(key Key, maxCost uint64) (uint64, Decision) {
	return l.Claim(key, maxCost).takeUpTo()
}

// Charge is [Limiter.Charge] for one key. It is refused only if key does not fit in the key table,
// and its overflow bucket has too few tokens.
func (l *KeyedLimiter) Charge(key Key, amount uint64) Decision {
	return l.Claim(key, amount).runOperation(native.Charge)
}

// Refund is [Limiter.Refund] for one key.
func (l *KeyedLimiter) Refund(key Key, amount uint64) {
	l.Claim(key, amount).runOperation(native.Refund)
}

// Reset is [Limiter.Reset] for one key.
func (l *KeyedLimiter) Reset(key Key) { l.Claim(key, 0).runOperation(native.Reset) }

// ResetAll resets every key, and frees their memory before it returns.
func (l *KeyedLimiter) ResetAll() { l.nativeHandle().ResetAll() }

// Reserve is [Limiter.Reserve] for one key.
func (l *KeyedLimiter) Reserve(key Key, cost uint64, maxWait time.Duration) *Reservation {
	reservation := new(Reservation)
	reservation.reserve(l.nativeHandle(), key, cost, maxWait)
	return reservation
}

// Wait is [Limiter.Wait] for one key.
func (l *KeyedLimiter) Wait(ctx context.Context, key Key) error { return l.WaitN(ctx, key, 1) }

// WaitN is [Limiter.WaitN] for one key.
func (l *KeyedLimiter) WaitN(ctx context.Context, key Key, cost uint64) error {
	return limitCalls{l.nativeHandle()}.WaitN(ctx, key, cost)
}

// Claim returns a request for cost of the key's tokens, for [CheckAll].
func (l *KeyedLimiter) Claim(key Key, cost uint64) Claim {
	return Claim{native.Claim{Limiter: l.nativeHandle(), Key: key.raw, Tokens: cost}}
}

// SetRule is [Limiter.SetRule] for every key. When it returns, every key is under the new rule.
func (l *KeyedLimiter) SetRule(rule Rule) error { return l.nativeHandle().SetRule(string(rule), false) }

// KeyCount returns the number of stored keys, including idle keys that have not been reclaimed yet.
func (l *KeyedLimiter) KeyCount() int { return l.nativeHandle().KeyCount() }

// MemoryBytes returns the size of the limiter's native memory, which Go's memory statistics omit.
func (l *KeyedLimiter) MemoryBytes() int { return l.nativeHandle().MemoryBytes() }

// Close frees the keys' memory now, and makes every later call refuse. Without it, the memory is
// freed at a garbage collection after the limiter's last use. It may race with any call, and
// returns nil.
func (l *KeyedLimiter) Close() error {
	l.nativeHandle().Close()
	return nil
}
