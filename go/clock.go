package limitry

import (
	"time"

	"limitry/internal/native"
)

// A ManualClock is a clock for tests and replays. Only Set and Advance move it, and never
// backwards. A wait on it lasts until another goroutine has advanced it far enough.
type ManualClock struct{ raw *native.Clock }

var epoch = time.Unix(0, 0)

// NewManualClock returns a clock at the Unix epoch.
func NewManualClock() *ManualClock { return &ManualClock{native.NewClock()} }

func (c *ManualClock) nativeHandle() *native.Clock {
	if c == nil {
		return nil
	}
	return c.raw
}

// Now returns the clock's time.
func (c *ManualClock) Now() time.Time { return epoch.Add(c.nativeHandle().Now()) }

// Set moves the clock to t, unless it is past t already.
func (c *ManualClock) Set(t time.Time) { c.nativeHandle().Set(t.Sub(epoch)) }

// Advance moves the clock forward by d, if d is positive.
func (c *ManualClock) Advance(d time.Duration) { c.nativeHandle().Advance(d) }
