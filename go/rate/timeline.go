package rate

import (
	"sync/atomic"
	"time"

	"limitry/internal/native"
)

// The engine's clock ends in 2262, and a caller may jump from the zero Time to today. So a jump of
// over a century counts as a decade.
const (
	maxTimeJump     = 100 * 365 * 24 * time.Hour
	clampedTimeJump = maxTimeJump / 10
)

// A timeline is a limiter's clock. It follows the system clock until a caller first passes a time.
// From then on it follows the caller's times, which may have any date.
type timeline struct {
	native.ClockedLimiter
	anchor atomic.Pointer[anchor]
}

// An anchor is one instant, as a caller's time and on the engine's clock.
type anchor struct {
	caller time.Time
	engine time.Duration
}

func (l *timeline) usesCallerTimes() bool { return l.anchor.Load() != nil }

// setAnchor stops the clock, and maps its current time to t, unless another goroutine has set an
// anchor first.
func (l *timeline) setAnchor(t time.Time) {
	l.Clock.Advance(0)
	l.anchor.CompareAndSwap(nil, &anchor{t, l.Clock.Now()})
}

// toEngineTime converts t to a time on the engine's clock.
func (l *timeline) toEngineTime(t time.Time) time.Duration {
	for {
		a := l.anchor.Load()
		if a == nil {
			l.setAnchor(time.Now())
		} else if since := t.Sub(a.caller); since <= maxTimeJump {
			return a.engine + min(max(since, -a.engine), InfDuration-a.engine)
		} else {
			l.anchor.CompareAndSwap(a, &anchor{t, min(l.Clock.Now(), InfDuration-clampedTimeJump) + clampedTimeJump})
		}
	}
}

// currentTime returns the engine's current time as a caller's time.
func (l *timeline) currentTime() time.Time {
	a := l.anchor.Load()
	if a == nil {
		return time.Now()
	}
	return a.caller.Add(l.Clock.Now() - a.engine)
}
