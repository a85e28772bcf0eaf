package limitry

import (
	"sync/atomic"
	"time"

	"limitry/internal/native"
)

// GuardSettings are a guard's thresholds, sizes and switches. Start from [DefaultGuardSettings].
type GuardSettings struct {
	Breaker BreakerSettings
	// Timeout is how long a call may take: 1 s by default. 0 is no timeout.
	Timeout time.Duration
	// MaxConcurrent is the maximum number of concurrent calls, and MaxFallbacks that of fallbacks:
	// 10 each by default. For outgoing calls, MaxConcurrent applies to each host.
	MaxConcurrent, MaxFallbacks int
	// Inline runs work on the caller's goroutine. That is faster, but at the timeout the caller
	// must wait until the work observes its context and returns.
	Inline bool
	// AutoConcurrency ignores MaxConcurrent, and finds the number of concurrent calls that gives the
	// most successes, as a [LoadShedder] does.
	AutoConcurrency bool
	// MaxRetries is how often the HTTP transport may repeat a failed request: 0 by default, up to 100.
	// See [Guard.ReserveRetry].
	MaxRetries int
}

// DefaultGuardSettings returns the defaults, which are Hystrix's.
func DefaultGuardSettings() GuardSettings {
	return convertGuardSettings(native.DefaultSettings(), false)
}

func convertGuardSettings(raw native.Settings, inline bool) GuardSettings {
	return GuardSettings{BreakerSettings(raw.Breaker), raw.Timeout, raw.MaxConcurrent, raw.MaxFallbacks, inline, raw.AutoConcurrency, raw.MaxRetries}
}

func (s GuardSettings) toNative() native.Settings {
	return native.Settings{
		Breaker: native.BreakerSettings(s.Breaker), Timeout: s.Timeout, MaxConcurrent: s.MaxConcurrent, MaxFallbacks: s.MaxFallbacks,
		AutoConcurrency: s.AutoConcurrency, MaxRetries: s.MaxRetries,
	}
}

// A Guard protects a service from one dependency, with a breaker, a bulkhead, a timeout and a limit
// on fallbacks. Call through it with [Do] or [Submit].
type Guard struct {
	raw    *native.GuardHandle
	inline atomic.Bool
}

// NewGuard returns a guard with its breaker closed. With [WithClock], that clock decides whether a
// result is late, but a caller still stops waiting by the real clock.
func NewGuard(settings GuardSettings, options ...Option) (*Guard, error) {
	raw, err := newGuardHandle(settings.toNative(), true, options)
	if err != nil {
		return nil, err
	}
	g := &Guard{raw: raw}
	g.inline.Store(settings.Inline)
	return g, nil
}

func (g *Guard) nativeHandle() *native.GuardHandle {
	if g == nil {
		return nil
	}
	return g.raw
}

// Settings returns the current settings.
func (g *Guard) Settings() GuardSettings {
	return convertGuardSettings(g.nativeHandle().GuardSettings(), g != nil && g.inline.Load())
}

// SetSettings replaces the settings, and is safe during calls. On an error, nothing changes.
func (g *Guard) SetSettings(settings GuardSettings) error {
	if err := g.nativeHandle().SetSettings(settings.toNative()); err != nil {
		return err
	}
	g.inline.Store(settings.Inline)
	return nil
}

// A Snapshot is a guard's state and statistics at one moment.
type Snapshot struct {
	// With a breaker for each host, State is Open if any is, and otherwise HalfOpen if any is.
	State BreakerState
	// InFlight is the number of running calls, including those whose callers have stopped waiting.
	InFlight int
	// Counts is the number of calls with each outcome since the guard was created.
	Counts map[Outcome]uint64
	// Percentiles of the latency of recent calls, within 7%. They are 0 if there were none.
	P50, P90, P99, Max time.Duration
}

// Snapshot returns the state, the counts and the recent latencies.
func (g *Guard) Snapshot() Snapshot {
	raw := g.nativeHandle().Snapshot()
	counts := map[Outcome]uint64{}
	for outcome := range outcomeNames {
		counts[outcome] = raw.Counts[outcome]
	}
	return Snapshot{BreakerState(raw.State), raw.InFlight, counts, raw.P50, raw.P90, raw.P99, raw.Max}
}
