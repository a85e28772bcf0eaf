package native

// #cgo noescape bridge_take_usage
// #cgo nocallback bridge_take_usage
// #include "query.h"
import "C"

import (
	"context"
	"math"
	"runtime"
	"time"
)

// RuleUsage is what a key has used under one rule. ResetAfter is the maximum Duration if the rule
// never resets.
type RuleUsage struct {
	Rule                   string
	Limit, Used, Remaining uint64
	ResetAfter             time.Duration
}

// Usage returns the usage of key, which must be valid, under each rule. Its error is
// ErrUnavailable, or one of [Limiter.RunQuery].
func (l *Limiter) Usage(ctx context.Context, key Key) ([]RuleUsage, error) {
	defer runtime.KeepAlive(l)
	result, err := l.RunQuery(ctx, usage, key, 0, 0)
	if err != nil {
		return nil, err
	}
	return takeUsage(result.query)
}

// takeUsage returns the result of a usage query whose decision is final, and frees the query.
func takeUsage(query C.uintptr_t) ([]RuleUsage, error) {
	var raw C.limitry_usage
	switch C.bridge_take_usage(query, &raw) {
	case C.LIMITRY_STATUS_OK:
	case C.LIMITRY_STATUS_UNKNOWN_LIMIT:
		return nil, ErrUnknownLimit
	default:
		return nil, ErrUnavailable
	}
	rules := make([]RuleUsage, raw.count)
	for index := range rules {
		rule := &raw.rules[index]
		rules[index] = RuleUsage{
			Rule:       C.GoString(&rule.rule[0]),
			Limit:      uint64(rule.limit),
			Used:       uint64(rule.used),
			Remaining:  uint64(rule.remaining),
			ResetAfter: time.Duration(min(uint64(rule.reset_after_ns), math.MaxInt64)),
		}
	}
	return rules, nil
}
