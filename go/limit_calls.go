package limitry

import (
	"context"
	"time"

	"limitry/internal/native"
)

// limitCalls implements the methods of a limit that may be in Redis. A goroutine that waits in one
// holds no thread. An error is that of the context, [ErrClosed], [ErrKey] or [ErrUnknownLimit], and
// comes with a refusal.
type limitCalls struct{ raw *native.Limiter }

// runOperation runs operation for key, on the fast path if possible.
func (r limitCalls) runOperation(
	ctx context.Context, operation native.Operation, key Key, tokens uint64, maxWait time.Duration,
) (Decision, error) {
	hasFastPath := operation == native.Check || operation == native.Peek || operation == native.Wait
	if hasFastPath && ctx.Err() == nil {
		if fastDecision := r.raw.TryRun(operation, key.raw, tokens); fastDecision.Verdict != native.Invalid {
			return Decision{fastDecision}, nil
		}
	}
	result, err := r.raw.RunQuery(ctx, operation, key.raw, tokens, maxWait)
	return convertResult(result, key, err)
}

// convertResult returns the decision in result, and err or the error that explains an Invalid
// verdict.
func convertResult(result native.QueryResult, key Key, err error) (Decision, error) {
	if err == nil && result.Verdict == native.Invalid {
		err = errorForVerdict(result.Decision, key)
	}
	return Decision{result.Decision}, err
}

// Headers are the values of an HTTP response's rate-limit headers. Under several rules, they
// describe the rule that refused, or else the one with the lowest remaining count.
type Headers struct {
	// HasLimit is false if there are no headers to send, because no rule applied to the request.
	HasLimit bool
	// Limit is X-RateLimit-Limit: a window's count, or a bucket's burst or queue.
	Limit uint64
	// Remaining is X-RateLimit-Remaining.
	Remaining uint64
	// Reset is X-RateLimit-Reset, unless it is 0: the seconds until the allowance is full. In a
	// refusal, it equals RetryAfter.
	Reset uint64
	// RetryAfter is Retry-After, unless it is 0: seconds, rounded up. It is 0 for an admission, and
	// for a cost that no wait will admit.
	RetryAfter uint64
}

// Admit is CheckN for an HTTP request. It sleeps for a leaky bucket's delay, and returns the values
// for the response's headers. If ctx ends during the delay, the tokens are refunded.
func (r limitCalls) Admit(
	ctx context.Context, key Key, cost uint64,
) (decision Decision, headers Headers, err error) {
	decision.raw = tryAdmit(ctx, r.raw, key, cost, &headers)
	if decision.raw.Verdict != native.Invalid {
		return decision, headers, nil
	}
	result, err := r.raw.RunQuery(ctx, native.Admit, key.raw, cost, 0)
	decision, err = convertResult(result, key, err)
	return decision, convertHeaders(result), err
}

// tryAdmit is the fast path of Admit, and fills in headers. If the verdict is Invalid, it has
// consumed nothing.
func tryAdmit(
	ctx context.Context, limiter *native.Limiter, key Key, cost uint64, headers *Headers,
) (fastDecision native.Decision) {
	if ctx.Err() != nil {
		return fastDecision
	}
	fastDecision, values := limiter.TryAdmit(key.raw, cost)
	headers.setValues(values, fastDecision.Remaining)
	return fastDecision
}

// setValues assigns each field separately. A composite literal would be copied in parts, which
// stalls the processor.
func (h *Headers) setValues(values native.HeaderValues, remaining uint64) {
	h.HasLimit, h.Limit, h.Remaining = values.HasLimit, values.Limit, remaining
	h.Reset, h.RetryAfter = uint64(values.Reset), uint64(values.RetryAfter)
}

func convertHeaders(result native.QueryResult) Headers {
	return Headers{result.HasLimit, result.Limit, result.Remaining, uint64(result.Reset), uint64(result.RetryAfter)}
}

// Check consumes one of key's tokens under every rule, or under none. Neither a refusal nor an
// unavailable Redis is an error. If ctx ends first, the token may have been consumed.
func (r limitCalls) Check(ctx context.Context, key Key) (Decision, error) {
	return r.runOperation(ctx, native.Check, key, 1, 0)
}

// CheckN is Check for cost tokens.
func (r limitCalls) CheckN(ctx context.Context, key Key, cost uint64) (Decision, error) {
	return r.runOperation(ctx, native.Check, key, cost, 0)
}

// Peek returns what Check would, but consumes nothing.
func (r limitCalls) Peek(ctx context.Context, key Key) (Decision, error) { return r.PeekN(ctx, key, 1) }

// PeekN returns what CheckN would, but consumes nothing.
func (r limitCalls) PeekN(ctx context.Context, key Key, cost uint64) (Decision, error) {
	return r.runOperation(ctx, native.Peek, key, cost, 0)
}

// Wait is [Limiter.Wait] for one key.
func (r limitCalls) Wait(ctx context.Context, key Key) error { return r.WaitN(ctx, key, 1) }

// WaitN is [Limiter.WaitN] for one key.
func (r limitCalls) WaitN(ctx context.Context, key Key, cost uint64) error {
	decision, err := r.runOperation(ctx, native.Wait, key, cost, timeLeft(ctx))
	if err != nil {
		return err
	}
	return errorForVerdict(decision.raw, key)
}

// Refund is [Limiter.Refund] under every rule. The decision has the remaining tokens. If its source
// is the fallback, the refund reaches Redis once Redis has recovered.
func (r limitCalls) Refund(ctx context.Context, key Key, amount uint64) (Decision, error) {
	return r.runOperation(ctx, native.Refund, key, amount, 0)
}

// Reset restores key's full allowance. The decision is as for Refund.
func (r limitCalls) Reset(ctx context.Context, key Key) (Decision, error) {
	return r.runOperation(ctx, native.Reset, key, 0, 0)
}

// TakeUpTo is [Limiter.TakeUpTo] for one key.
func (r limitCalls) TakeUpTo(ctx context.Context, key Key, maxCost uint64) (uint64, Decision, error) {
	result, err := r.raw.RunQuery(ctx, native.TakeUpTo, key.raw, maxCost, 0)
	decision, err := convertResult(result, key, err)
	return result.Limit, decision, err
}

// Charge is [Limiter.Charge] for one key. The cost has already been incurred, so it is charged even
// if ctx has ended.
func (r limitCalls) Charge(ctx context.Context, key Key, amount uint64) (Decision, error) {
	return r.runOperation(context.WithoutCancel(ctx), native.Charge, key, amount, 0)
}

// Reserve is [Limiter.Reserve] for one key. With an error, the reservation refuses.
func (r limitCalls) Reserve(
	ctx context.Context, key Key, cost uint64, maxWait time.Duration,
) (reservation *Reservation, err error) {
	// Reserve must be inlined, so that the reservation can be on the caller's stack.
	reservation = new(Reservation)
	return reservation, reservation.reserveShared(ctx, r.raw, key, cost, maxWait)
}

// Claim returns a request for cost of the key's tokens, for [CheckAll].
func (r limitCalls) Claim(key Key, cost uint64) Claim {
	return Claim{native.Claim{Limiter: r.raw, Key: key.raw, Tokens: cost}}
}

// CheckBatch checks each key in order, including duplicates, and appends the decisions to dst. In
// Redis it blocks for one round trip to each primary.
func (r limitCalls) CheckBatch(ctx context.Context, dst []Decision, keys []Key) ([]Decision, error) {
	return r.CheckBatchN(ctx, dst, keys, nil)
}

// CheckBatchN is CheckBatch with a cost for each key. Keys past the end of costs cost 1.
func (r limitCalls) CheckBatchN(
	ctx context.Context, dst []Decision, keys []Key, costs []uint64,
) ([]Decision, error) {
	if err := ctx.Err(); err != nil {
		return append(dst, make([]Decision, len(keys))...), err
	}
	return checkBatch(r.raw, dst, keys, costs)
}
