package limitry

import (
	"context"

	"limitry/internal/native"
)

// A Permit is the result of Enter. If the call was admitted, it counts against an in-flight rule
// until the permit is released. A Permit must not be copied.
type Permit struct {
	decision Decision
	headers  Headers
	raw      native.Entry
}

// Decision returns whether the call was admitted.
func (p *Permit) Decision() Decision { return p.decision }

// Headers returns the values for the response's headers.
func (p *Permit) Headers() Headers { return p.headers }

// Release ends the call. It does nothing a second time, or after a refusal or an error, and does
// not wait for Redis.
func (p *Permit) Release() { p.raw.Release() }

// Enter is Admit for a call that counts against an in-flight rule until its permit is released. It
// is one call, whatever its cost in tokens. In Redis the permit is a lease, which is renewed until
// then.
func (r limitCalls) Enter(ctx context.Context, key Key, cost uint64) (permit *Permit, err error) {
	// Enter must be inlined, so that the permit can be on the caller's stack.
	permit = new(Permit)
	return permit, permit.enter(ctx, r.raw, key, cost)
}

// Enter is [Limiter.Enter] for one key.
func (l *KeyedLimiter) Enter(ctx context.Context, key Key, cost uint64) (permit *Permit, err error) {
	permit = new(Permit)
	return permit, permit.enter(ctx, l.nativeHandle(), key, cost)
}

// Enter is [Limiter.Admit] for a call that counts against an in-flight rule until its permit is
// released. It is one call, whatever its cost in tokens.
func (l *Limiter) Enter(ctx context.Context, cost uint64) (permit *Permit, err error) {
	permit = new(Permit)
	return permit, permit.enter(ctx, l.nativeHandle(), Key{}, cost)
}

func (p *Permit) enter(ctx context.Context, limiter *native.Limiter, key Key, cost uint64) (err error) {
	if ctx.Err() == nil {
		if fastDecision, values := p.raw.TryEnter(limiter, key.raw, cost); fastDecision.Verdict != native.Invalid {
			p.decision.raw = fastDecision
			p.headers.setValues(values, fastDecision.Remaining)
			return nil
		}
	}
	result, err := p.raw.Enter(ctx, limiter, key.raw, cost)
	p.headers = convertHeaders(result)
	p.decision, err = convertResult(result, key, err)
	return err
}
