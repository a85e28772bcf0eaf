package native

// #cgo noescape bridge_enter
// #cgo nocallback bridge_enter
// #cgo noescape bridge_finish_call
// #cgo nocallback bridge_finish_call
// #include "guard.h"
import "C"

import (
	"log/slog"
	"math"
	"runtime"
	"runtime/debug"
	"time"
	"unsafe"
)

// A GuardHandle is a native guard, breaker or bulkhead. A nil GuardHandle refuses every call.
type GuardHandle struct {
	handle
	kind     C.bridge_guard_kind
	listener func(Event)
}

// NewGuardHandle creates a guard if isGuard is true, and otherwise a breaker.
func NewGuardHandle(settings Settings, isGuard bool, options Options) (*GuardHandle, error) {
	defer runtime.KeepAlive(options.Clock)
	raw, err := settings.toNative()
	if err != nil {
		return nil, err
	}
	g := &GuardHandle{kind: C.BRIDGE_BREAKER, listener: options.Listener}
	listener := C.bridge_make_listener(options.Listener != nil)
	var errorBuffer C.limitry_error
	if isGuard {
		var guard *C.limitry_guard
		err = convertStatus(C.limitry_guard_new(&raw, options.Clock.raw(), &listener, &guard, &errorBuffer), &errorBuffer)
		g.setGuardPointer(guard)
	} else {
		var breaker *C.limitry_breaker
		err = convertStatus(C.limitry_breaker_new(&raw.breaker, options.Clock.raw(), &listener, &breaker, &errorBuffer), &errorBuffer)
		g.setPointer(unsafe.Pointer(breaker), func(raw unsafe.Pointer) { C.limitry_breaker_free((*C.limitry_breaker)(raw)) })
	}
	return g, err
}

func (g *GuardHandle) setGuardPointer(guard *C.limitry_guard) *GuardHandle {
	g.kind = C.BRIDGE_GUARD
	g.setPointer(unsafe.Pointer(guard), func(raw unsafe.Pointer) { C.limitry_guard_free((*C.limitry_guard)(raw)) })
	return g
}

// NewBulkhead creates a bulkhead with size permits.
func NewBulkhead(size int) *GuardHandle {
	var raw *C.limitry_bulkhead
	C.limitry_bulkhead_new(clampToUint32(size), &raw)
	g := &GuardHandle{kind: C.BRIDGE_BULKHEAD}
	g.setPointer(unsafe.Pointer(raw), func(raw unsafe.Pointer) { C.limitry_bulkhead_free((*C.limitry_bulkhead)(raw)) })
	return g
}

func (g *GuardHandle) raw() unsafe.Pointer {
	if g == nil {
		return nil
	}
	return g.pointer
}

// dispatchEvents passes each of events to the listener. It also keeps g alive during the preceding
// native call.
func (g *GuardHandle) dispatchEvents(events *C.bridge_events) {
	for _, e := range events.list[:events.count] {
		g.notifyListener(Event{uint32(e.outcome), time.Duration(e.latency_ns), uint32(e.from), uint32(e.to)})
	}
	runtime.KeepAlive(g)
}

// notifyListener passes event to the listener. It recovers and logs a panic, because it may run on
// a goroutine where the program cannot recover one.
func (g *GuardHandle) notifyListener(event Event) {
	defer func() {
		if value := recover(); value != nil {
			logMessage(slog.LevelError, "a listener panicked", "panic", value, "stack", string(debug.Stack()))
		}
	}()
	g.listener(event)
}

// SetSettings replaces the settings of a guard or a breaker.
func (g *GuardHandle) SetSettings(settings Settings) error {
	raw, err := settings.toNative()
	if err != nil {
		return err
	}
	if g == nil {
		return ErrClosed
	}
	var errorBuffer C.limitry_error
	var events C.bridge_events
	status := C.bridge_set_settings(g.kind, C.uintptr_t(uintptr(g.pointer)), &raw, &errorBuffer, &events)
	g.dispatchEvents(&events)
	return convertStatus(status, &errorBuffer)
}

// A Permit is the permission to make one guarded call. It must not be copied.
type Permit struct {
	guard *GuardHandle
	// query keeps alive the memory that raw points into, for an outgoing call.
	query *retainedQuery
	raw   C.limitry_permit
}

// Enter requests a permit from g for a call. If fallbackFor is not None, the permit is for the
// fallback of a call with that outcome. Enter returns whether the call was admitted, the outcome of
// a refusal, and the time until the timeout, which is the maximum Duration if there is none.
func (p *Permit) Enter(
	g *GuardHandle, fallbackFor uint32,
) (isAdmitted bool, refusal uint32, timeLeft time.Duration) {
	if g == nil {
		return false, None, 0
	}
	p.guard = g
	if g.kind == C.BRIDGE_BREAKER && p.tryEnter() {
		return true, None, math.MaxInt64
	}
	kind := g.kind
	if fallbackFor != None {
		kind = C.BRIDGE_FALLBACK
	}
	return p.enterNative(kind, C.uintptr_t(uintptr(g.pointer)), fallbackFor)
}

// EnterOutgoing is like Enter, for a call whose [Admission.WaitForGuard] on g has returned. If the
// call's limit denied it, the refusal is Cancelled.
func (p *Permit) EnterOutgoing(
	g *GuardHandle, admission *Admission,
) (isAdmitted bool, refusal uint32, timeLeft time.Duration) {
	p.guard, p.query = g, admission.query
	return p.enterNative(C.BRIDGE_OUTGOING, p.query.owned.query, None)
}

// enterNative requests a permit through cgo. kind selects the type of handle.
func (p *Permit) enterNative(
	kind C.bridge_guard_kind, handle C.uintptr_t, fallbackFor uint32,
) (isAdmitted bool, refusal uint32, timeLeft time.Duration) {
	var events C.bridge_events
	entry := C.bridge_enter(kind, handle, C.uint32_t(fallbackFor), &p.raw, &events)
	if events.count > 0 {
		p.dispatchOrRelease(&events)
	}
	runtime.KeepAlive(p.guard)
	return entry.is_admitted != 0, uint32(entry.outcome), time.Duration(min(entry.time_left_ns, math.MaxInt64))
}

// dispatchOrRelease dispatches events. If the listener exits its goroutine, it releases the permit,
// which the caller then cannot do.
func (p *Permit) dispatchOrRelease(events *C.bridge_events) {
	isDispatched := false
	defer func() {
		if !isDispatched {
			p.Finish(Cancelled, false)
		}
	}()
	p.guard.dispatchEvents(events)
	isDispatched = true
}

// Finish records outcome, and releases the permit unless isStillRunning is true. It returns the
// recorded outcome, or None if another goroutine recorded one first.
func (p *Permit) Finish(outcome uint32, isStillRunning bool) uint32 {
	if outcome == Success && p.guard.kind == C.BRIDGE_BREAKER && trySucceed(&p.raw) {
		runtime.KeepAlive(p.guard)
		return Success
	}
	var events C.bridge_events
	recorded := C.bridge_finish_call(&p.raw, C.uint32_t(outcome), C.bool(isStillRunning), &events)
	runtime.KeepAlive(p.query)
	p.guard.dispatchEvents(&events)
	return uint32(recorded)
}
