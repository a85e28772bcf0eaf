package native

// #cgo noescape bridge_start_acquisition
// #cgo nocallback bridge_start_acquisition
// #cgo noescape bridge_poll_acquisition
// #cgo nocallback bridge_poll_acquisition
// #cgo noescape bridge_release_permit
// #cgo nocallback bridge_release_permit
// #cgo nocallback bridge_take_tags
// #include "shedder.h"
import "C"

import (
	"context"
	"runtime"
	"sync"
	"time"
	"unsafe"

	"limitry/internal/leaf"
)

// The priorities.
const (
	PriorityNormal = C.LIMITRY_PRIORITY_NORMAL
	PriorityHigh   = C.LIMITRY_PRIORITY_HIGH
	PriorityLow    = C.LIMITRY_PRIORITY_LOW
)

// A Shedder is a native load shedder. Only a call on it can make one of its waiters ready, so each
// such call wakes them itself, and no goroutine is needed. A native shedder must therefore have only
// one Shedder at a time.
type Shedder struct {
	handle
	notifier C.uintptr_t

	mutex sync.Mutex
	// wakeUps has a channel for the tag of each waiting call.
	wakeUps map[C.uint64_t]chan struct{}
	lastTag C.uint64_t
}

// NewShedder creates a load shedder. clock may be nil.
func NewShedder(clock *Clock) *Shedder {
	defer runtime.KeepAlive(clock)
	var raw *C.limitry_shedder
	C.limitry_shedder_new(clock.raw(), &raw)
	return wrapShedder(raw)
}

func wrapShedder(raw *C.limitry_shedder) *Shedder {
	var notifier *C.limitry_bell
	C.limitry_bell_new_without_fd(&notifier)
	s := &Shedder{notifier: C.uintptr_t(uintptr(unsafe.Pointer(notifier))), wakeUps: map[C.uint64_t]chan struct{}{}}
	s.setPointer(unsafe.Pointer(raw), func(raw unsafe.Pointer) {
		C.limitry_shedder_free((*C.limitry_shedder)(raw))
		C.limitry_bell_free(notifier)
	})
	return s
}

// Shedder returns a new handle on the load shedder called name.
func (r *Registry) Shedder(name string) (*Shedder, error) {
	defer runtime.KeepAlive(r)
	var raw *C.limitry_shedder
	err := callWithStrings(ErrSettings, []string{name}, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		return C.limitry_registry_shedder(r.raw(), texts[0], &raw, errorBuffer)
	})
	if err != nil {
		return nil, err
	}
	return wrapShedder(raw), nil
}

// HasShedder reports whether the rules define the load shedder called name.
func (r *Registry) HasShedder(name string) bool {
	defer runtime.KeepAlive(r)
	var isDefined C.bool
	_ = callWithStrings(ErrSettings, []string{name}, func(texts []*C.char, _ *C.limitry_error) C.limitry_status {
		C.limitry_registry_has_shedder(r.raw(), texts[0], &isDefined)
		return C.LIMITRY_STATUS_OK
	})
	return bool(isDefined)
}

// A ShedderSnapshot has the same fields as limitry.LoadShedderSnapshot, so that it converts to that.
type ShedderSnapshot struct {
	Limit, InFlight, QueueLength int
	BaselineLatency              time.Duration
	AdmittedCount, ShedCount     uint64
}

// Snapshot returns the limit, the load and the counts, or zeros if s is nil.
func (s *Shedder) Snapshot() ShedderSnapshot {
	if s == nil {
		return ShedderSnapshot{}
	}
	defer runtime.KeepAlive(s)
	var raw C.limitry_shedder_snapshot
	C.limitry_shedder_get_snapshot((*C.limitry_shedder)(s.pointer), &raw)
	return ShedderSnapshot{
		int(raw.limit), int(raw.in_flight), int(raw.queue_length),
		toDuration(raw.baseline_latency_ns), uint64(raw.admitted_count), uint64(raw.shed_count),
	}
}

// wakeWaiters wakes each call that the library has notified.
func (s *Shedder) wakeWaiters() {
	defer runtime.KeepAlive(s)
	for {
		taken := C.bridge_take_tags(s.notifier)
		if taken.count == 0 {
			return
		}
		s.mutex.Lock()
		for _, tag := range taken.tags[:taken.count] {
			select {
			case s.wakeUps[tag] <- struct{}{}:
			default:
			}
		}
		s.mutex.Unlock()
		if int(taken.count) < len(taken.tags) {
			return
		}
	}
}

// A ShedderPermit is the permit for one call. It must not be copied.
type ShedderPermit struct {
	// shedder is nil unless the permit is held.
	shedder *Shedder
	raw     C.limitry_permit
}

// TryAcquire takes a permit of s without cgo, and reports whether it could.
func (p *ShedderPermit) TryAcquire(s *Shedder) bool {
	if directLeaves.acquireShedderPermit == 0 {
		return false
	}
	result := leaf.Call(directLeaves.acquireShedderPermit, s.pointer, unsafe.Pointer(&p.raw))
	if result == C.LIMITRY_ACQUISITION_MISSED {
		return false
	}
	p.shedder = s
	if result == C.LIMITRY_ACQUISITION_ADMITTED_AFTER_YIELD {
		runtime.Gosched()
	}
	return true
}

// Acquire takes a permit of s, and waits in its queue if necessary. If the call is shed, retryAfter
// is positive. The error is that of ctx, or ErrSettings if tenant or priority is invalid.
func (p *ShedderPermit) Acquire(
	ctx context.Context, s *Shedder, tenant Key, priority uint32,
) (retryAfter time.Duration, err error) {
	var timeout time.Duration
	if deadline, hasDeadline := ctx.Deadline(); hasDeadline {
		timeout = max(time.Until(deadline), 1)
	}
	claim := C.bridge_claim{
		handle: C.uintptr_t(uintptr(s.pointer)), kind: C.uint32_t(tenant.Kind),
		words: [2]C.uint64_t{C.uint64_t(tenant.First), C.uint64_t(tenant.Second)},
	}
	result := C.bridge_start_acquisition(claim, (*C.uint8_t)(tenant.Data), C.uint32_t(priority), toNanos(timeout), &p.raw)
	if result.query != 0 {
		result, err = p.waitInQueue(ctx, s, result.query)
	}
	s.wakeWaiters()
	switch {
	case bool(result.is_invalid):
		return 0, ErrSettings
	case !bool(result.is_admitted):
		return toDuration(result.wait_ns), err
	}
	p.shedder = s
	if result.should_yield {
		runtime.Gosched()
	}
	return 0, nil
}

// waitInQueue polls query until it has a result or ctx is done, and frees it.
func (p *ShedderPermit) waitInQueue(
	ctx context.Context, s *Shedder, query C.uintptr_t,
) (C.bridge_acquisition, error) {
	wakeUp := make(chan struct{}, 1)
	s.mutex.Lock()
	s.lastTag++
	tag := s.lastTag
	s.wakeUps[tag] = wakeUp
	s.mutex.Unlock()
	timer := time.NewTimer(time.Hour)
	defer func() {
		timer.Stop()
		s.mutex.Lock()
		defer s.mutex.Unlock()
		delete(s.wakeUps, tag)
	}()
	for {
		// Starting the call may have made an earlier waiter ready.
		s.wakeWaiters()
		result := C.bridge_poll_acquisition(C.uintptr_t(uintptr(s.pointer)), query, s.notifier, tag, &p.raw)
		if result.query == 0 {
			return result, nil
		}
		timer.Reset(toDuration(result.wait_ns))
		select {
		case <-wakeUp:
		case <-timer.C:
		case <-ctx.Done():
			C.bridge_cancel_acquisition(query)
			return C.bridge_acquisition{}, ctx.Err()
		}
	}
}

// Release ends the call with outcome, unless the permit is not held.
func (p *ShedderPermit) Release(outcome uint32) {
	s := p.shedder
	if s == nil {
		return
	}
	p.shedder = nil
	function := directLeaves.releaseShedderPermit
	if outcome == Success && function != 0 && leaf.Call(function, unsafe.Pointer(&p.raw), nil) != 0 {
		runtime.KeepAlive(s)
		return
	}
	C.bridge_release_permit(&p.raw, C.uint32_t(outcome))
	s.wakeWaiters()
}
