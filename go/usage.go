package limitry

import (
	"context"
	"time"

	"limitry/internal/native"
)

// RuleUsage is what a key has used under one rule, for a dashboard or an invoice. For an in-flight
// rule, the numbers count permits. A lock-out has a limit of 1, which is used while the key is
// locked out.
type RuleUsage struct {
	// Rule is the rule that the other fields are about, in its canonical form.
	Rule Rule
	// Limit is a window's count, or a bucket's burst or queue.
	Limit uint64
	// Used is the tokens in use, with open reservations at their estimates. After an overrun or a
	// change to a smaller rule, it exceeds Limit.
	Used uint64
	// Remaining is the tokens that a check could consume now.
	Remaining uint64
	// ResetAfter is the time until a fixed window ends or, for another rule, until nothing is in
	// use. It is the maximum Duration for an in-flight rule, and for a rule that never refills.
	ResetAfter time.Duration
}

func convertUsage(rules []native.RuleUsage, err error) (usage []RuleUsage, _ error) {
	for _, rule := range rules {
		usage = append(usage, RuleUsage{Rule(rule.Rule), rule.Limit, rule.Used, rule.Remaining, rule.ResetAfter})
	}
	return usage, err
}

// Usage returns what key has in use under each rule of its plan, in the order of the rules. It
// consumes nothing. With Redis it takes one round trip, and fails with [ErrUnavailable] if Redis
// does not reply.
func (r limitCalls) Usage(ctx context.Context, key Key) ([]RuleUsage, error) {
	if key.raw.Kind == invalidKeyKind {
		return nil, ErrKey
	}
	return convertUsage(r.raw.Usage(ctx, key.raw))
}

// Usage is [SharedLimiter.Usage].
func (l *Limit) Usage(ctx context.Context, key Key) ([]RuleUsage, error) {
	return limitCalls{l.nativeHandle()}.Usage(ctx, key)
}

// Usage is [Limiter.Usage] for one key. It returns nil for an invalid key.
func (l *KeyedLimiter) Usage(key Key) []RuleUsage {
	usage, _ := limitCalls{l.nativeHandle()}.Usage(context.Background(), key)
	return usage
}

// Usage returns what is in use under each rule, in the order of the rules, or nil if l is closed.
func (l *Limiter) Usage() []RuleUsage {
	usage, _ := limitCalls{l.nativeHandle()}.Usage(context.Background(), Key{})
	return usage
}

// SettleWithUsage is [Reservation.Settle] for a reservation from a [Limit] or a [SharedLimiter],
// and returns its key's usage afterwards. The settlement applies even if there is an error, which
// is as for [SharedLimiter.Usage]. The list is empty if the reservation was refused or has ended,
// or if no rule applied to it.
func (r *Reservation) SettleWithUsage(ctx context.Context, actualCost uint64) ([]RuleUsage, error) {
	if r.hasEnded.Swap(true) {
		return nil, nil
	}
	return convertUsage(r.raw.SettleWithUsage(ctx, actualCost))
}
