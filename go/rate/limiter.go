package rate

import (
	"sync"
	"sync/atomic"
	"time"

	"limitry/internal/native"
)

// A Limiter is a token bucket that holds Burst tokens and gains Limit of them a second. It is safe
// for concurrent use. The zero Limiter refuses every event.
type Limiter struct {
	bucket atomic.Pointer[bucket]
	// engine is created at the first use.
	engine atomic.Pointer[engine]
	// changeMutex serializes the engine's creation, changes to the bucket, and cancellations. No
	// decision locks it.
	changeMutex sync.Mutex
}

// An engine is the native limiter behind a [Limiter], with its clock.
type engine struct {
	timeline
	// hasDecided is set by the first decision on the system clock. Until then, the first time that
	// a caller passes counts as now, whatever its date.
	hasDecided atomic.Bool
	// lastDelayed is the newest reservation that had to wait.
	lastDelayed atomic.Pointer[reservationState]
}

// markDecided sets hasDecided, and returns e.
func (e *engine) markDecided() *engine {
	if !e.hasDecided.Load() {
		e.hasDecided.Store(true)
	}
	return e
}

// NewLimiter returns a full bucket of b tokens that gains r a second.
func NewLimiter(r Limit, b int) *Limiter {
	lim := new(Limiter)
	lim.bucket.Store(newBucket(r, b))
	return lim
}

var zeroBucket = newBucket(0, 0)

func (lim *Limiter) currentBucket() *bucket {
	if b := lim.bucket.Load(); b != nil {
		return b
	}
	return zeroBucket
}

// getEngine returns the engine, which it creates if necessary. t is the time that the caller
// passed, or nil.
func (lim *Limiter) getEngine(t *time.Time) *engine {
	e := lim.engine.Load()
	if e == nil {
		e = lim.createEngine(t != nil)
	}
	if t != nil && !e.usesCallerTimes() && !e.hasDecided.Load() {
		e.setAnchor(*t)
	}
	return e
}

func (lim *Limiter) createEngine(hasCallerTime bool) *engine {
	lim.changeMutex.Lock()
	defer lim.changeMutex.Unlock()
	if lim.engine.Load() == nil {
		e := new(engine)
		// A bucket's rule is always in range.
		e.Init(lim.currentBucket().formatRule())
		// Only a time inside a testing/synctest bubble has no monotonic reading. The system clock
		// does not apply there.
		if now := time.Now(); !hasCallerTime && now == now.Round(0) {
			e.setAnchor(now)
		}
		lim.engine.Store(e)
	}
	return lim.engine.Load()
}

// getEngineAt returns the engine with its clock advanced to t, or to now if t is nil.
func (lim *Limiter) getEngineAt(t *time.Time) *engine {
	e := lim.getEngine(t)
	if t != nil {
		e.Clock.Set(e.toEngineTime(*t))
	} else if e.usesCallerTimes() {
		e.Clock.Set(e.toEngineTime(time.Now()))
	}
	return e
}

func (e *engine) newClaim(tokens uint64) native.Claim {
	return native.Claim{Limiter: &e.Limiter, Tokens: tokens}
}

// Limit returns the events a second.
func (lim *Limiter) Limit() Limit { return lim.currentBucket().limit }

// Burst returns the maximum number of tokens that one call may consume.
func (lim *Limiter) Burst() int { return lim.currentBucket().burst }

// Allow consumes a token, if one is available now.
func (lim *Limiter) Allow() bool {
	return lim.currentBucket().limit == Inf || lim.allowNow(1)
}

func (lim *Limiter) allowNow(n int) bool {
	if e := lim.getEngine(nil); !e.usesCallerTimes() {
		return e.markDecided().Limiter.TryRun(native.Check, native.Key{}, uint64(n)).Allowed()
	}
	return lim.AllowN(time.Now(), n)
}

// AllowN consumes n tokens, if that many are available at time t. A negative n refunds tokens,
// unless the balance would still be negative.
func (lim *Limiter) AllowN(t time.Time, n int) bool {
	b := lim.currentBucket()
	if b.limit == Inf {
		return true
	}
	if b.isTooSmallFor(n) {
		return false
	}
	e := lim.getEngine(&t)
	if n >= 0 {
		return e.Limiter.AllowAt(uint64(n), &e.Clock, e.toEngineTime(t))
	}
	if lim.TokensAt(t)+b.tokensIn(time.Nanosecond) < float64(n) {
		return false
	}
	lim.getEngineAt(&t).newClaim(-uint64(n)).Run(native.Refund)
	return true
}

// Tokens returns the number of tokens available now. Reservations can make it negative.
func (lim *Limiter) Tokens() float64 { return lim.TokensAt(time.Now()) }

// TokensAt returns the number of tokens that would be available at time t.
func (lim *Limiter) TokensAt(t time.Time) float64 {
	b, e := lim.currentBucket(), lim.engine.Load()
	if e == nil {
		return float64(b.size)
	}
	// The wait for a peek at the entire burst is the time until the bucket is full.
	peek, _ := e.newClaim(b.size).Run(native.Peek)
	if peek.Verdict != native.Deny {
		return float64(peek.Remaining)
	}
	untilFull := peek.Wait - min(max(t.Sub(e.currentTime()), 0), peek.Wait)
	// peek.Remaining is exact, even if the wait was rounded or saturated.
	tokens := float64(b.size) - b.tokensIn(untilFull)
	if peek.Remaining > 0 && (peek.Wait == InfDuration || tokens < float64(peek.Remaining)) {
		return float64(peek.Remaining)
	}
	return tokens
}

// SetLimit changes the events a second from now on.
func (lim *Limiter) SetLimit(newLimit Limit) { lim.updateBucket(nil, &newLimit, nil) }

// SetLimitAt changes the events a second from time t on.
func (lim *Limiter) SetLimitAt(t time.Time, newLimit Limit) { lim.updateBucket(&t, &newLimit, nil) }

// SetBurst changes the size of the bucket from now on. It adds no tokens.
func (lim *Limiter) SetBurst(newBurst int) { lim.updateBucket(nil, nil, &newBurst) }

// SetBurstAt changes the size of the bucket from time t on. It adds no tokens.
func (lim *Limiter) SetBurstAt(t time.Time, newBurst int) { lim.updateBucket(&t, nil, &newBurst) }

// updateBucket sets limit and burst from time t on. A nil t means now, and a nil limit or burst is
// unchanged.
func (lim *Limiter) updateBucket(t *time.Time, limit *Limit, burst *int) {
	e := lim.getEngineAt(t)
	lim.changeMutex.Lock()
	defer lim.changeMutex.Unlock()
	old := lim.currentBucket()
	if limit == nil {
		limit = &old.limit
	}
	if burst == nil {
		burst = &old.burst
	}
	next := newBucket(*limit, *burst)
	// The rule is in range, so SetRule fails only if memory runs out. The engine then completes the
	// change by itself.
	_ = e.Limiter.SetRule(next.formatRule(), true)
	lim.bucket.Store(next)
}
