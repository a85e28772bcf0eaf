package native

// #cgo noescape bridge_keyed_check
// #cgo nocallback bridge_keyed_check
// #cgo noescape bridge_run
// #cgo nocallback bridge_run
// #include "bridge.h"
import "C"

import (
	"runtime"
	"time"
	"unsafe"
)

// A Limiter is a native limit of any kind. A nil Limiter acts as a closed one.
type Limiter struct {
	handle
	kind C.uint32_t
	// owner is the store or registry whose closing also closes a shared or named limit.
	owner   *Owner
	closing chan struct{}
	// parent is the limiter whose native handle a plan borrows. This field keeps it reachable.
	parent *Limiter
}

// Options are the settings of a new limiter, guard or breaker. The zero values are the defaults.
type Options struct {
	Keyed    bool
	Clock    *Clock
	MaxKeys  uint64
	Listener func(Event)
}

// NewLimiter creates a single or keyed limiter for rule.
func NewLimiter(rule string, options Options) (*Limiter, error) {
	defer runtime.KeepAlive(options.Clock)
	settings := C.limitry_options{clock: options.Clock.raw(), max_keys: C.uint64_t(options.MaxKeys)}
	var single *C.limitry_limiter
	var keyed *C.limitry_keyed
	err := callWithStrings(ErrRule, []string{rule}, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		if options.Keyed {
			return C.limitry_keyed_new(texts[0], &settings, &keyed, errorBuffer)
		}
		return C.limitry_limiter_new(texts[0], &settings, &single, errorBuffer)
	})
	if err != nil {
		return nil, err
	}
	l := &Limiter{kind: C.LIMITRY_KIND_LIMITER, closing: make(chan struct{})}
	if options.Keyed {
		l.kind = C.LIMITRY_KIND_KEYED
		l.setPointer(unsafe.Pointer(keyed), func(raw unsafe.Pointer) { C.limitry_keyed_free((*C.limitry_keyed)(raw)) })
	} else {
		l.setPointer(unsafe.Pointer(single), func(raw unsafe.Pointer) { C.limitry_limiter_free((*C.limitry_limiter)(raw)) })
	}
	return l, nil
}

// raw returns the native pointer, or nil if l is closed.
func (l *Limiter) raw() unsafe.Pointer {
	if l.IsClosed() {
		return nil
	}
	return l.pointer
}

// address returns the native pointer as an integer, which cgo does not check, or 0 if l is closed.
func (l *Limiter) address() C.uintptr_t { return C.uintptr_t(uintptr(l.raw())) }

// Close makes every later call fail, and frees the keys. The remaining memory must outlive the
// calls in flight, so it is freed with the handle.
func (l *Limiter) Close() {
	defer runtime.KeepAlive(l)
	if l == nil || l.closed.Swap(true) {
		return
	}
	close(l.closing)
	if l.kind == C.LIMITRY_KIND_KEYED {
		C.limitry_keyed_reset_all((*C.limitry_keyed)(l.pointer))
	}
}

// validateDecision converts raw, and keeps l alive during the call that produced it. If l has been
// closed, it returns an Invalid decision, because the call may have seen a key that Close had
// reset.
func (l *Limiter) validateDecision(raw C.bridge_decision) Decision {
	if l.IsClosed() {
		return Decision{}
	}
	return unpackDecision(raw)
}

// IsClosed reports whether l is nil or closed, or its owner is closed.
func (l *Limiter) IsClosed() bool {
	return l == nil || l.closed.Load() || (l.owner != nil && l.owner.closed.Load())
}

// runWithCgo is the slow path of TryRun. The verdict is Invalid for a call that may have to block.
func (l *Limiter) runWithCgo(operation Operation, key Key, tokens uint64) Decision {
	isKeyed := l.kind == C.LIMITRY_KIND_KEYED
	switch {
	case operation == Wait || !isKeyed && l.kind != C.LIMITRY_KIND_LIMITER:
		return Decision{}
	case operation == Peek:
		result, _ := Claim{l, key, tokens}.Run(Peek)
		return result
	case isKeyed:
		return l.validateDecision(C.bridge_keyed_check(l.address(), (*C.uint8_t)(key.Data),
			C.uint64_t(key.First), C.uint64_t(key.Second), C.uint32_t(key.Kind), C.uint64_t(tokens)))
	default:
		return l.validateDecision(C.bridge_limiter_check(l.address(), C.uint64_t(tokens)))
	}
}

// AllowAt reports whether a token bucket admits cost at the time sinceEpoch. Only an admission
// advances clock to that time.
func (l *Limiter) AllowAt(cost uint64, clock *Clock, sinceEpoch time.Duration) bool {
	if isAllowed, isCompleted := l.tryAllowAt(cost, sinceEpoch); isCompleted {
		return isAllowed
	}
	isAllowed := C.bridge_limiter_allow_at(l.address(), C.uint64_t(cost), C.uintptr_t(uintptr(clock.pointerIfOpen())), toNanos(sinceEpoch))
	runtime.KeepAlive(l)
	runtime.KeepAlive(clock)
	return bool(isAllowed)
}

// RefusesAt reports whether cost would still be refused at sinceEpoch, if clock has not reached
// that time. The maximum Duration means at any time.
func (l *Limiter) RefusesAt(cost uint64, clock *Clock, sinceEpoch time.Duration) bool {
	isRefused := C.bridge_refuses_at(l.address(), C.uint64_t(cost), C.uintptr_t(uintptr(clock.pointerIfOpen())), toNanos(sinceEpoch))
	runtime.KeepAlive(l)
	runtime.KeepAlive(clock)
	return bool(isRefused)
}

// Run runs operation on a limit that never blocks. It returns the decision, and the tokens that
// TakeUpTo granted.
func (c Claim) Run(operation Operation) (Decision, uint64) {
	var packed C.bridge_claim
	c.packInto(&packed)
	raw := C.bridge_run(C.uint32_t(operation), packed, (*C.uint8_t)(c.Key.Data))
	if result := c.Limiter.validateDecision(raw.decision); result.Verdict != Invalid {
		return result, uint64(raw.granted)
	}
	return Decision{}, 0
}

// SetRule replaces the rule. With keepAvailable, a token bucket that is not keyed keeps its
// available tokens.
func (l *Limiter) SetRule(rule string, keepAvailable bool) error {
	defer runtime.KeepAlive(l)
	return callWithStrings(ErrRule, []string{rule}, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		switch raw := l.raw(); {
		case raw != nil && l.kind == C.LIMITRY_KIND_KEYED:
			return C.limitry_keyed_set_rule((*C.limitry_keyed)(raw), texts[0], errorBuffer)
		case keepAvailable:
			return C.limitry_limiter_set_rule_keeping_available((*C.limitry_limiter)(raw), texts[0], errorBuffer)
		default:
			return C.limitry_limiter_set_rule((*C.limitry_limiter)(raw), texts[0], errorBuffer)
		}
	})
}

// ResetAll resets every key of a keyed limiter.
func (l *Limiter) ResetAll() {
	defer runtime.KeepAlive(l)
	C.limitry_keyed_reset_all((*C.limitry_keyed)(l.raw()))
}

// KeyCount returns the number of keys that a keyed limiter stores.
func (l *Limiter) KeyCount() int {
	defer runtime.KeepAlive(l)
	var count C.size_t
	C.limitry_keyed_key_count((*C.limitry_keyed)(l.raw()), &count)
	return int(count)
}

// MemoryBytes returns the size of a keyed limiter's native memory.
func (l *Limiter) MemoryBytes() int {
	defer runtime.KeepAlive(l)
	var bytes C.size_t
	C.limitry_keyed_memory_bytes((*C.limitry_keyed)(l.raw()), &bytes)
	return int(bytes)
}
