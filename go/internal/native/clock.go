package native

// #cgo noescape limitry_clock_now
// #cgo nocallback limitry_clock_now
// #include "bridge.h"
import "C"

import (
	"runtime"
	"time"
	"unsafe"
)

// A Clock is a manual clock. Its times are durations since the Unix epoch. The methods of a nil
// Clock do nothing.
type Clock struct{ handle }

// NewClock returns a clock at the epoch.
func NewClock() *Clock {
	var raw *C.limitry_clock
	C.limitry_clock_new(&raw)
	c := new(Clock)
	c.setPointer(unsafe.Pointer(raw), func(raw unsafe.Pointer) { C.limitry_clock_free((*C.limitry_clock)(raw)) })
	return c
}

func (c *Clock) raw() *C.limitry_clock {
	if c == nil {
		return nil
	}
	return (*C.limitry_clock)(c.pointerIfOpen())
}

// Now returns the clock's time since the Unix epoch.
func (c *Clock) Now() time.Duration {
	defer runtime.KeepAlive(c)
	var ns C.uint64_t
	C.limitry_clock_now(c.raw(), &ns)
	return time.Duration(ns)
}

// Set moves the clock to sinceEpoch, unless it is already past that time.
func (c *Clock) Set(sinceEpoch time.Duration) {
	defer runtime.KeepAlive(c)
	C.limitry_clock_set(c.raw(), toNanos(sinceEpoch))
}

// Advance moves the clock forward by duration.
func (c *Clock) Advance(duration time.Duration) {
	defer runtime.KeepAlive(c)
	C.limitry_clock_advance(c.raw(), toNanos(duration))
}

// toNanos converts d to nanoseconds. A negative d becomes 0.
func toNanos(d time.Duration) C.uint64_t { return C.uint64_t(max(d, 0)) }

// A ClockedLimiter is a limiter with its own running clock. It is never closed, and must not be
// copied.
type ClockedLimiter struct {
	Limiter Limiter
	Clock   Clock
}

// Init creates the clock and the limiter, with one cleanup for both. If rule is invalid, the
// limiter refuses every call.
func (t *ClockedLimiter) Init(rule string) {
	var clock *C.limitry_clock
	var limiter *C.limitry_limiter
	C.limitry_clock_new_running(&clock)
	_ = callWithStrings(ErrRule, []string{rule}, func(texts []*C.char, errorBuffer *C.limitry_error) C.limitry_status {
		return C.limitry_limiter_new(texts[0], &C.limitry_options{clock: clock}, &limiter, errorBuffer)
	})
	t.Limiter.pointer, t.Clock.pointer = unsafe.Pointer(limiter), unsafe.Pointer(clock)
	runtime.AddCleanup(t, func(pointers [2]unsafe.Pointer) {
		C.limitry_limiter_free((*C.limitry_limiter)(pointers[0]))
		C.limitry_clock_free((*C.limitry_clock)(pointers[1]))
	}, [2]unsafe.Pointer{t.Limiter.pointer, t.Clock.pointer})
}
