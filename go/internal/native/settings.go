package native

// #include "bridge.h"
import "C"

import (
	"fmt"
	"math"
	"runtime"
	"time"
)

// The outcomes, and a breaker's states.
const (
	None             = C.LIMITRY_OUTCOME_NONE
	Success          = C.LIMITRY_OUTCOME_SUCCESS
	Failure          = C.LIMITRY_OUTCOME_FAILURE
	Timeout          = C.LIMITRY_OUTCOME_TIMEOUT
	Rejected         = C.LIMITRY_OUTCOME_REJECTED
	ShortCircuited   = C.LIMITRY_OUTCOME_SHORT_CIRCUITED
	BadRequest       = C.LIMITRY_OUTCOME_BAD_REQUEST
	Cancelled        = C.LIMITRY_OUTCOME_CANCELLED
	CallerDeadline   = C.LIMITRY_OUTCOME_CALLER_DEADLINE
	FallbackSuccess  = C.LIMITRY_OUTCOME_FALLBACK_SUCCESS
	FallbackFailure  = C.LIMITRY_OUTCOME_FALLBACK_FAILURE
	FallbackRejected = C.LIMITRY_OUTCOME_FALLBACK_REJECTED

	Closed       = C.LIMITRY_BREAKER_STATE_CLOSED
	Open         = C.LIMITRY_BREAKER_STATE_OPEN
	HalfOpen     = C.LIMITRY_BREAKER_STATE_HALF_OPEN
	ForcedOpen   = C.LIMITRY_BREAKER_STATE_FORCED_OPEN
	ForcedClosed = C.LIMITRY_BREAKER_STATE_FORCED_CLOSED
)

// An Event is the end of a call or, if Outcome is None, a change of a breaker's state.
type Event struct {
	Outcome  uint32
	Latency  time.Duration
	From, To uint32
}

// BreakerSettings has the same fields as limitry.BreakerSettings, so that each converts to the
// other.
type BreakerSettings struct {
	Window                 time.Duration
	MinCalls, ErrorPercent int
	SlowCall               time.Duration
	SlowPercent            int
	OpenTime               time.Duration
	Probes                 int
	ForceOpen, ForceClosed bool
}

// Settings are the settings of a guard. A breaker reads only the field Breaker.
type Settings struct {
	Breaker                                 BreakerSettings
	Timeout                                 time.Duration
	MaxConcurrent, MaxFallbacks, MaxRetries int
	AutoConcurrency                         bool
}

func clampToUint32(n int) C.uint32_t { return C.uint32_t(min(max(int64(n), 0), math.MaxUint32)) }

func toDuration(ns C.uint64_t) time.Duration { return time.Duration(min(ns, math.MaxInt64)) }

// toNative converts s to the C struct. Its error wraps ErrSettings.
func (s Settings) toNative() (raw C.limitry_guard_settings, err error) {
	b := s.Breaker
	// The C fields are unsigned, so the library could not report a negative value.
	var name string
	var value any
	switch {
	case s.Timeout < 0:
		name, value = "Timeout", s.Timeout
	case b.SlowCall < 0:
		name, value = "SlowCall", b.SlowCall
	case b.MinCalls < 0:
		name, value = "MinCalls", b.MinCalls
	case s.MaxConcurrent < 0:
		return raw, fmt.Errorf("%w: MaxConcurrent is %d, expected 1 or more", ErrSettings, s.MaxConcurrent)
	case s.MaxFallbacks < 0:
		name, value = "MaxFallbacks", s.MaxFallbacks
	case s.MaxRetries < 0:
		name, value = "MaxRetries", s.MaxRetries
	}
	if name != "" {
		return raw, fmt.Errorf("%w: %s is %v, expected 0 or more", ErrSettings, name, value)
	}
	return C.limitry_guard_settings{
		breaker: C.limitry_breaker_settings{
			window_ns: toNanos(b.Window), slow_call_ns: toNanos(b.SlowCall), open_time_ns: toNanos(b.OpenTime),
			min_calls: clampToUint32(b.MinCalls), error_percent: clampToUint32(b.ErrorPercent), slow_percent: clampToUint32(b.SlowPercent),
			probes: clampToUint32(b.Probes), force_open: C.bool(b.ForceOpen), force_closed: C.bool(b.ForceClosed),
		},
		timeout_ns: toNanos(s.Timeout), max_concurrent: clampToUint32(s.MaxConcurrent), max_fallbacks: clampToUint32(s.MaxFallbacks),
		max_retries: clampToUint32(s.MaxRetries), auto_concurrency: C.bool(s.AutoConcurrency),
	}, nil
}

func convertSettings(raw *C.limitry_guard_settings) Settings {
	b := &raw.breaker
	return Settings{
		BreakerSettings{
			toDuration(b.window_ns), int(b.min_calls), int(b.error_percent), toDuration(b.slow_call_ns), int(b.slow_percent),
			toDuration(b.open_time_ns), int(b.probes), bool(b.force_open), bool(b.force_closed),
		},
		toDuration(raw.timeout_ns), int(raw.max_concurrent), int(raw.max_fallbacks), int(raw.max_retries), bool(raw.auto_concurrency),
	}
}

// DefaultSettings returns the library's defaults.
func DefaultSettings() Settings {
	var raw C.limitry_guard_settings
	C.limitry_guard_default_settings(&raw)
	return convertSettings(&raw)
}

// GuardSettings returns the settings of a guard.
func (g *GuardHandle) GuardSettings() Settings {
	defer runtime.KeepAlive(g)
	var raw C.limitry_guard_settings
	C.limitry_guard_get_settings((*C.limitry_guard)(g.raw()), &raw)
	return convertSettings(&raw)
}

// BreakerStatus returns a breaker's settings and state.
func (g *GuardHandle) BreakerStatus() (BreakerSettings, uint32) {
	defer runtime.KeepAlive(g)
	var raw C.limitry_guard_settings
	var state C.limitry_breaker_state
	C.limitry_breaker_get_settings((*C.limitry_breaker)(g.raw()), &raw.breaker)
	C.limitry_breaker_get_state((*C.limitry_breaker)(g.raw()), &state)
	return convertSettings(&raw).Breaker, uint32(state)
}

// A Snapshot is a guard's state and statistics at one moment.
type Snapshot struct {
	State              uint32
	InFlight           int
	Counts             [FallbackRejected + 1]uint64
	P50, P90, P99, Max time.Duration
}

// Snapshot returns the state and statistics of a guard.
func (g *GuardHandle) Snapshot() Snapshot {
	defer runtime.KeepAlive(g)
	var raw C.limitry_snapshot
	C.limitry_guard_snapshot((*C.limitry_guard)(g.raw()), &raw)
	s := Snapshot{
		State: uint32(raw.state), InFlight: int(raw.in_flight),
		P50: toDuration(raw.p50_ns), P90: toDuration(raw.p90_ns), P99: toDuration(raw.p99_ns), Max: toDuration(raw.max_ns),
	}
	for outcome := range s.Counts {
		s.Counts[outcome] = uint64(raw.counts[outcome])
	}
	return s
}

// Resize sets the number of a bulkhead's permits.
func (g *GuardHandle) Resize(size int) {
	defer runtime.KeepAlive(g)
	C.limitry_bulkhead_resize((*C.limitry_bulkhead)(g.raw()), clampToUint32(size))
}

// InFlight returns the number of a bulkhead's permits that are in use.
func (g *GuardHandle) InFlight() int {
	defer runtime.KeepAlive(g)
	var permitCount C.uint32_t
	C.limitry_bulkhead_in_flight((*C.limitry_bulkhead)(g.raw()), &permitCount)
	return int(permitCount)
}
