package limitry

import (
	"time"

	"limitry/internal/native"
)

// A Verdict is the outcome of a [Decision].
type Verdict uint32

const (
	// Invalid refuses because the call could not be made: the limiter is closed or uninitialized,
	// the key is the zero netip.Addr, there are too many claims, or the rules do not define the
	// limit.
	Invalid Verdict = native.Invalid
	// Allow admits the request immediately.
	Allow Verdict = native.Allow
	// Delay admits the request, which should proceed after [Decision.Delay].
	Delay Verdict = native.Delay
	// Deny refuses. The same request is admitted after [Decision.RetryAfter], unless other requests
	// consume the tokens first.
	Deny Verdict = native.Deny
	// Never refuses, and no wait will help: the cost is above the limit, or the rule never refills.
	Never Verdict = native.Never
	// Full refuses because the key table has no capacity for the key, and the overflow bucket that
	// it shares with other such keys is empty. [Decision.RetryAfter] is the time to wait, if a wait
	// will help.
	Full Verdict = native.Full
)

var verdictNames = [...]string{
	Invalid: "invalid", Allow: "allow", Delay: "delay", Deny: "deny", Never: "never", Full: "full",
}

// String returns the verdict's name in lower case.
func (v Verdict) String() string {
	if v >= Verdict(len(verdictNames)) {
		v = Invalid
	}
	return verdictNames[v]
}

// A Source is the component that made a [Decision].
type Source uint8

const (
	// SourceLocal is this process, for a limit that is not in Redis.
	SourceLocal Source = native.Local
	// SourceRedis is Redis, either for this call or in a cached refusal.
	SourceRedis Source = native.Redis
	// SourceFallback is this process, for a shared limit, because Redis did not respond.
	SourceFallback Source = native.Fallback
)

// String returns "local", "redis" or "fallback".
func (s Source) String() string {
	return map[Source]string{SourceLocal: "local", SourceRedis: "redis", SourceFallback: "fallback"}[s]
}

// A Reason is why a request was refused.
type Reason uint8

const (
	// ReasonNone is for an admission, or a call that could not be made.
	ReasonNone Reason = native.NoReason
	// ReasonOverLimit means that a rule has too few tokens left.
	ReasonOverLimit Reason = native.OverLimit
	// ReasonInFlight means that the key has its maximum number of calls in flight.
	ReasonInFlight Reason = native.InFlight
	// ReasonLockedOut means that an earlier refusal has locked the key out.
	ReasonLockedOut Reason = native.LockedOut
	// ReasonBlocked means that the key is listed as blocked, or the limit's mode is to block.
	ReasonBlocked Reason = native.Blocked
	// ReasonUnavailable means that Redis did not respond, and the fallback cannot admit the
	// request.
	ReasonUnavailable Reason = native.Unavailable
	// ReasonFull is the reason for the verdict [Full].
	ReasonFull Reason = native.TableFull
)

// String returns the reason in lower case, such as "locked out".
func (r Reason) String() string {
	return map[Reason]string{
		ReasonNone: "none", ReasonOverLimit: "over the limit", ReasonInFlight: "in flight", ReasonLockedOut: "locked out",
		ReasonBlocked: "blocked", ReasonUnavailable: "unavailable", ReasonFull: "full",
	}[r]
}

// A Decision is the result of a call on a limiter. A refusal has consumed nothing. The zero
// Decision is a refusal.
type Decision struct{ raw native.Decision }

// DecisionFields are the values that a [Decision]'s methods return.
type DecisionFields struct {
	Verdict   Verdict
	Remaining uint64
	// Wait is the Delay of an admission, or the RetryAfter of a refusal.
	Wait   time.Duration
	Reason Reason
	Source Source
	// RefusedBy is from 0 to 63, and RefusingRule from 0 to 15.
	RefusedBy, RefusingRule int
	WouldRefuse             bool
}

// NewDecision returns a decision that no limiter has made, for a test of the code that reads it.
func NewDecision(fields DecisionFields) Decision {
	raw := native.Decision{Verdict: uint32(fields.Verdict), Remaining: fields.Remaining, Wait: fields.Wait}
	return Decision{raw.WithDetails(native.DecisionDetails{
		RefusedBy:    uint8(fields.RefusedBy),
		Source:       uint8(fields.Source),
		Reason:       uint8(fields.Reason),
		RefusingRule: uint8(fields.RefusingRule),
		WouldRefuse:  fields.WouldRefuse,
	})}
}

// Verdict returns the outcome of the decision.
func (d Decision) Verdict() Verdict { return Verdict(d.raw.Verdict) }

// Allowed reports whether the request was admitted, immediately or after [Decision.Delay].
func (d Decision) Allowed() bool { return d.raw.Allowed() }

// Remaining returns the number of tokens left, rounded down. It is 0 if the key is in debt.
func (d Decision) Remaining() uint64 { return d.raw.Remaining }

// Delay returns how long an admitted caller should wait. It is 0 unless the verdict is [Delay].
func (d Decision) Delay() time.Duration { return d.waitIf(d.Allowed()) }

// RetryAfter returns the time until the same request would be admitted. It is 0 after an admission,
// or if no wait will help.
func (d Decision) RetryAfter() time.Duration { return d.waitIf(!d.Allowed()) }

// RefusedBy returns the index of the claim or rule that caused a refusal, when there are several.
func (d Decision) RefusedBy() int { return d.raw.RefusedBy() }

// RefusingRule returns the index, within its limit, of the rule that caused a refusal.
func (d Decision) RefusingRule() int { return d.raw.RefusingRule() }

// Reason returns why the request was refused or, in shadow mode, why it would have been.
func (d Decision) Reason() Reason { return Reason(d.raw.Reason()) }

// WouldRefuse reports whether the request was admitted only because its limit is in shadow mode.
func (d Decision) WouldRefuse() bool { return d.raw.WouldRefuse() }

// Source returns the component that made the decision.
func (d Decision) Source() Source { return Source(d.raw.Source()) }

// waitIf returns the decision's wait if condition is true, and otherwise 0.
func (d Decision) waitIf(condition bool) time.Duration {
	if !condition {
		return 0
	}
	return d.raw.Wait
}
