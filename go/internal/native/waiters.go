package native

// #include "bridge.h"
import "C"

import (
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"
)

// A waiter lets the library wake one goroutine. Waiters are reused, so a wake-up may be spurious. A
// waiter with no notifier has only a timer, which is created on demand.
type waiter struct {
	notifier *C.limitry_bell
	tag      C.uint64_t
	wakeUp   chan struct{}
	timer    *time.Timer
	// mayBlock is true if the next poll may block for up to a millisecond for a reply.
	mayBlock bool
}

// waiters has the process's only notifier, which is never freed.
var waiters waiterPool

// A waiterPool reuses waiters. A waiter's tag is its index in all.
type waiterPool struct {
	mutex     sync.Mutex
	notifier  *C.limitry_bell
	all, free []*waiter
}

// start creates the notifier and the goroutine that reads it, unless they exist.
func (r *waiterPool) start() error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.notifier != nil {
		return nil
	}
	var notifier *C.limitry_bell
	var errorBuffer C.limitry_error
	var descriptor C.int
	if err := convertStatus(C.limitry_bell_new(&notifier, &errorBuffer), &errorBuffer); err != nil {
		return err
	}
	C.limitry_bell_fd(notifier, &descriptor)
	// The descriptor is non-blocking, so Go's network poller accepts it.
	file, err := os.NewFile(uintptr(descriptor), "limitry").SyscallConn()
	if err != nil {
		return fmt.Errorf("limitry: %w", err)
	}
	r.notifier = notifier
	go r.dispatchWakeUps(file)
	return nil
}

// dispatchWakeUps wakes the waiter of each tag that the notifier reports through file.
func (r *waiterPool) dispatchWakeUps(file syscall.RawConn) {
	tags, count := make([]C.uint64_t, 256), new(C.size_t)
	readTags := func(uintptr) bool {
		C.limitry_bell_take(r.notifier, &tags[0], C.size_t(len(tags)), count)
		return *count > 0
	}
	for file.Read(readTags) == nil {
		r.mutex.Lock()
		all := r.all
		r.mutex.Unlock()
		for _, tag := range tags[:*count] {
			select {
			case all[tag].wakeUp <- struct{}{}:
			default:
			}
		}
	}
}

// acquire returns a free waiter, or a new one.
func (r *waiterPool) acquire() *waiter {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if last := len(r.free) - 1; last >= 0 {
		w := r.free[last]
		r.free = r.free[:last]
		return w
	}
	w := &waiter{notifier: r.notifier, tag: C.uint64_t(len(r.all)), wakeUp: make(chan struct{}, 1), timer: time.NewTimer(time.Hour)}
	r.all = append(r.all, w)
	return w
}

// release stops w's timer, and returns w to the pool if it came from acquire.
func (r *waiterPool) release(w *waiter) {
	if w.timer != nil {
		w.timer.Stop()
	}
	if w.notifier == nil {
		return
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.free = append(r.free, w)
}
