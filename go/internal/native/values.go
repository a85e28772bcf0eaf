package native

// #include "bridge.h"
import "C"

import "time"

// The verdicts, the sources, the reasons, the kinds of key, and the maximum number of claims in one
// call.
const (
	Invalid = C.LIMITRY_VERDICT_INVALID
	Allow   = C.LIMITRY_VERDICT_ALLOW
	Delay   = C.LIMITRY_VERDICT_DELAY
	Deny    = C.LIMITRY_VERDICT_DENY
	Never   = C.LIMITRY_VERDICT_NEVER
	Full    = C.LIMITRY_VERDICT_FULL

	Local    = C.LIMITRY_SOURCE_LOCAL
	Redis    = C.LIMITRY_SOURCE_REDIS
	Fallback = C.LIMITRY_SOURCE_FALLBACK

	NoReason    = C.LIMITRY_REASON_NONE
	OverLimit   = C.LIMITRY_REASON_OVER_LIMIT
	InFlight    = C.LIMITRY_REASON_IN_FLIGHT
	LockedOut   = C.LIMITRY_REASON_LOCKED_OUT
	Blocked     = C.LIMITRY_REASON_BLOCKED
	Unavailable = C.LIMITRY_REASON_UNAVAILABLE
	TableFull   = C.LIMITRY_REASON_FULL

	Bytes   = C.LIMITRY_KEY_KIND_BYTES
	Integer = C.LIMITRY_KEY_KIND_INTEGER
	Address = C.LIMITRY_KEY_KIND_ADDRESS

	MaxClaims = C.LIMITRY_MAX_CLAIMS
)

// An Operation is the action that a call performs on a key.
type Operation uint32

// The operations.
const (
	Check       Operation = C.LIMITRY_OPERATION_CHECK
	Admit       Operation = C.LIMITRY_OPERATION_ADMIT
	Peek        Operation = C.LIMITRY_OPERATION_PEEK
	TakeUpTo    Operation = C.LIMITRY_OPERATION_TAKE_UP_TO
	Wait        Operation = C.LIMITRY_OPERATION_WAIT
	enter       Operation = C.LIMITRY_OPERATION_ENTER
	waitToEnter Operation = C.LIMITRY_OPERATION_WAIT_TO_ENTER
	usage       Operation = C.LIMITRY_OPERATION_USAGE
	Charge      Operation = C.LIMITRY_OPERATION_CHARGE
	Refund      Operation = C.LIMITRY_OPERATION_REFUND
	Reset       Operation = C.LIMITRY_OPERATION_RESET
	Pause       Operation = C.LIMITRY_OPERATION_PAUSE
)

// A Decision is the result of an operation. details is packed as in bridge_decision.
type Decision struct {
	Remaining        uint64
	Wait             time.Duration
	Verdict, details uint32
}

// DecisionDetails are the fields that a Decision packs.
type DecisionDetails struct {
	RefusedBy, Source, Reason, RefusingRule uint8
	WouldRefuse                             bool
}

// WithDetails returns a copy of d that has details.
func (d Decision) WithDetails(details DecisionDetails) Decision {
	d.details = uint32(details.RefusedBy) | uint32(details.Source)<<8 | uint32(details.Reason)<<16 |
		uint32(details.RefusingRule&0x7f)<<24
	if details.WouldRefuse {
		d.details |= 1 << 31
	}
	return d
}

// RefusedBy returns the index of the claim or rule that caused a refusal.
func (d Decision) RefusedBy() int { return int(uint8(d.details)) }

// WithRefusedBy returns a copy of d whose RefusedBy is index.
func (d Decision) WithRefusedBy(index int) Decision {
	d.details = d.details&^0xff | uint32(index)
	return d
}

// Source returns Local, Redis or Fallback, whichever made the decision.
func (d Decision) Source() uint8 { return uint8(d.details >> 8) }

// Reason returns why the request was refused, or would have been in shadow mode.
func (d Decision) Reason() uint8 { return uint8(d.details >> 16) }

// RefusingRule returns the index, within its limit, of the rule that refused the request.
func (d Decision) RefusingRule() int { return int(d.details >> 24 & 0x7f) }

// WouldRefuse reports whether the request was admitted only because of shadow mode.
func (d Decision) WouldRefuse() bool { return d.details>>31 != 0 }

// Allowed reports whether the request was admitted.
func (d Decision) Allowed() bool { return d.Verdict == Allow || d.Verdict == Delay }

func unpackDecision(raw C.bridge_decision) Decision {
	return Decision{uint64(raw.remaining), time.Duration(raw.wait_ns), uint32(raw.verdict), uint32(raw.details)}
}

// A Key identifies a caller. It has only four fields, so that Go keeps it in registers.
type Key struct {
	Data *byte
	// First and Second are the length of Data and zero, an integer and zero, or the two halves of
	// an address.
	First, Second uint64
	Kind          uint32
}

// A Claim is a number of tokens against one limit. A limiter that is not keyed ignores the key.
type Claim struct {
	Limiter *Limiter
	Key     Key
	Tokens  uint64
}

// packClaim returns the C form of a claim on l, which must not be nil. Unlike [Claim.packInto], it
// keeps the handle of a closed limiter.
func (l *Limiter) packClaim(key Key, tokens uint64) C.bridge_claim {
	return C.bridge_claim{
		handle:     C.uintptr_t(uintptr(l.pointer)),
		words:      [2]C.uint64_t{C.uint64_t(key.First), C.uint64_t(key.Second)},
		tokens:     C.uint64_t(tokens),
		kind:       C.uint32_t(key.Kind),
		limit_kind: l.kind,
	}
}

// packInto writes c to packed, except for the offset of the key's bytes.
func (c *Claim) packInto(packed *C.bridge_claim) {
	packed.handle = c.Limiter.address()
	if packed.handle != 0 {
		packed.limit_kind = c.Limiter.kind
	}
	packed.words[0], packed.words[1] = C.uint64_t(c.Key.First), C.uint64_t(c.Key.Second)
	packed.tokens, packed.kind = C.uint64_t(c.Tokens), C.uint32_t(c.Key.Kind)
}
