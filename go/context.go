package limitry

import (
	"context"
	"reflect"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
	"weak"
)

// A workContext is the context of guarded work. While the work runs, it ends with the caller's
// context or at the guard's timeout. After a success its timeout is removed: it then ends only with
// the caller's context, so that the result, such as a response body, can still be read. No context
// in the standard library can remove its timeout.
type workContext struct {
	caller   context.Context
	deadline time.Time
	// isWatched is true if Do waits on the caller's context and on a timer, and ends this context
	// when either fires.
	isWatched bool
	// isLazy is true if Err and Done read the clock, and the timer is created only with the done
	// channel. That requires a caller that cannot cancel, because only a timer can order a timeout
	// and a cancellation.
	isLazy bool

	// isTimeoutRemoved is set after a success, when only the caller's context can end this one.
	hasEnded, isTimeoutRemoved atomic.Bool

	mutex sync.Mutex
	// err is written once, before hasEnded is set.
	err error
	// isTimeoutDisabled is set when the work has returned a result, after which the timeout cannot
	// fire.
	isTimeoutDisabled bool
	// done is created by the first call of Done.
	done  chan struct{}
	timer *time.Timer
	// stopPropagation unregisters this context from the caller's context.
	stopPropagation func() bool
	callbacks       map[*doneCallback]struct{}
}

// A doneCallback is a function to run when a workContext ends. Each derived context registers one.
type doneCallback struct {
	run func()
	// stop is set once the callback has been moved to the caller's context.
	stop func() bool
}

func (c *workContext) Deadline() (time.Time, bool) {
	parentDeadline, ok := c.caller.Deadline()
	if c.isTimeoutRemoved.Load() || (ok && parentDeadline.Before(c.deadline)) {
		return parentDeadline, ok
	}
	return c.deadline, true
}

func (c *workContext) Value(key any) any {
	if c.hasEnded.Load() && c.err != c.caller.Err() {
		// context.Cause must not report the caller's cause as this context's own.
		return context.WithoutCancel(c.caller).Value(key)
	}
	return c.caller.Value(key)
}

func (c *workContext) Done() <-chan struct{} {
	c.expireIfDue()
	c.mutex.Lock()
	defer c.mutex.Unlock()
	switch {
	case c.done != nil:
	case c.isTimeoutRemoved.Load():
		return c.caller.Done()
	case c.err != nil:
		c.done = make(chan struct{})
		close(c.done)
	default:
		c.done = make(chan struct{})
		if c.isLazy {
			c.timer = time.AfterFunc(time.Until(c.deadline), c.expire)
		}
		if !c.isWatched && c.caller.Done() != nil {
			c.stopPropagation = context.AfterFunc(c.caller, func() { _ = c.Err() })
		}
	}
	return c.done
}

func (c *workContext) Err() error {
	c.expireIfDue()
	return c.pollErr()
}

// expireIfDue ends a lazy context whose deadline has passed.
func (c *workContext) expireIfDue() {
	if c.isLazy && !c.hasEnded.Load() && !c.isTimeoutRemoved.Load() && time.Until(c.deadline) <= 0 {
		c.endUnless(&c.isTimeoutDisabled, context.DeadlineExceeded)
	}
}

// pollErr returns the context's error, after ending it if the caller's context has ended. It does
// not read the clock.
func (c *workContext) pollErr() error {
	if !c.hasEnded.Load() {
		err := c.caller.Err()
		if err == nil {
			return nil
		}
		c.end(err)
		if c.isTimeoutRemoved.Load() {
			// Once the timeout is removed, another goroutine closes the done channel.
			<-c.Done()
			return err
		}
	}
	// The goroutine that ends the context holds the mutex until the done channel is closed.
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.err
}

// AfterFunc lets package context link a derived context to this one without a goroutine.
func (c *workContext) AfterFunc(run func()) (stop func() bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.isTimeoutRemoved.Load() {
		return context.AfterFunc(c.caller, run)
	}
	if c.err != nil {
		go run()
		return func() bool { return false }
	}
	if c.callbacks == nil {
		c.callbacks = map[*doneCallback]struct{}{}
	}
	callback := &doneCallback{run: run}
	c.callbacks[callback] = struct{}{}
	return func() bool {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		_, wasWaiting := c.callbacks[callback]
		delete(c.callbacks, callback)
		return wasWaiting || (callback.stop != nil && callback.stop())
	}
}

// expire ends the context at the guard's timeout, unless the work has returned a result.
func (c *workContext) expire() {
	if c.pollErr() == nil {
		c.endUnless(&c.isTimeoutDisabled, context.DeadlineExceeded)
	}
}

func (c *workContext) end(err error) { c.endUnless(new(bool), err) }

// endUnless ends the context with err, unless it has ended, its timeout is removed, or *shouldSkip
// is true. It reads shouldSkip under the mutex.
func (c *workContext) endUnless(shouldSkip *bool, err error) {
	c.mutex.Lock()
	if *shouldSkip || c.err != nil || c.isTimeoutRemoved.Load() {
		c.mutex.Unlock()
		return
	}
	c.err = err
	c.hasEnded.Store(true)
	if c.done != nil {
		close(c.done)
	}
	callbacks := c.detach()
	c.mutex.Unlock()
	for callback := range callbacks {
		callback.run()
	}
}

// detach stops the timer and the propagation from the caller, and removes and returns the
// callbacks. The mutex must be held.
func (c *workContext) detach() (callbacks map[*doneCallback]struct{}) {
	if c.timer != nil {
		c.timer.Stop()
	}
	if c.stopPropagation != nil {
		c.stopPropagation()
	}
	callbacks = c.callbacks
	c.callbacks = nil
	c.stopPropagation = nil
	return callbacks
}

// disableTimeout prevents the timeout from firing, and reports whether it had already fired.
func (c *workContext) disableTimeout() (hasExpired bool) {
	c.expireIfDue()
	c.mutex.Lock()
	c.isTimeoutDisabled = true
	c.mutex.Unlock()
	return c.hasEnded.Load() && c.err != c.caller.Err()
}

// removeTimeout makes the context end only with the caller's context.
func (c *workContext) removeTimeout() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.err != nil {
		return
	}
	c.isTimeoutRemoved.Store(true)
	for callback := range c.detach() {
		callback.stop = context.AfterFunc(c.caller, callback.run)
	}
	if c.done != nil && c.caller.Done() != nil {
		// Only a time inside a testing/synctest bubble has no monotonic reading.
		closeWhenDone(c.caller, c.done, c.deadline == c.deadline.Round(0))
	}
}

// closeWhenDone closes done when parent ends. parent may never end, so it references the channel
// weakly, and the callback is removed once the channel is unreachable. The weak pointer is to the
// channel and not to its context, because a goroutine that waits on the channel may have dropped
// the context.
func closeWhenDone(parent context.Context, done chan struct{}, isInBubble bool) {
	channel := (*byte)(reflect.ValueOf(done).UnsafePointer())
	weakChannel := weak.Make(channel)
	stop := context.AfterFunc(parent, func() {
		if channel := weakChannel.Value(); channel != nil {
			close(*(*chan struct{})(unsafe.Pointer(&channel)))
		}
	})
	// A cleanup runs outside any testing/synctest bubble, and so may not use a bubble's channels.
	if !isInBubble {
		runtime.AddCleanup(channel, func(stop func() bool) { stop() }, stop)
	}
}
