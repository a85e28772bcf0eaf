package native

// #cgo noescape bridge_reserve
// #cgo nocallback bridge_reserve
// #cgo noescape limitry_keep
// #cgo noescape bridge_start_reserve
// #cgo nocallback bridge_start_reserve
// #cgo noescape bridge_take_reservation
// #cgo nocallback bridge_take_reservation
// #cgo noescape limitry_settle
// #cgo nocallback limitry_settle
// #cgo noescape bridge_start_settlement
// #cgo nocallback bridge_start_settlement
// #include "query.h"
import "C"

import (
	"context"
	"math"
	"runtime"
	"time"
)

// A Reservation holds reserved tokens, if there are any. Only one goroutine may use it at a time,
// and it must not be copied.
type Reservation struct {
	// limiter keeps alive the native memory that raw points into. It is nil if raw has nothing to
	// settle.
	limiter *Limiter
	raw     C.limitry_reservation
	// If remote is not nil, it holds the reservation instead of limiter and raw.
	remote *remoteReservation
}

// A remoteReservation owns native memory, which the garbage collector frees if it is never settled.
type remoteReservation struct {
	cleanup runtime.Cleanup
	owned   *Reservation
}

// ReserveLocal reserves tokens from a limiter that is not shared or named. It takes no Claim,
// because storing the limiter would then move the key's bytes to the heap.
func (r *Reservation) ReserveLocal(limiter *Limiter, key Key, tokens uint64, maxWait time.Duration) Decision {
	if limiter.IsClosed() {
		return Decision{}
	}
	r.limiter = limiter
	if limiter.tryLeaf(directLeaves.reserve[limiter.kind], key, tokens, &r.raw.decision) {
		// Close may have reset the key during the call, so the decision cannot be trusted.
		if limiter.IsClosed() {
			return Decision{}
		}
		return convertDecision(&r.raw.decision)
	}
	raw := C.bridge_reserve(limiter.packClaim(key, tokens), (*C.uint8_t)(key.Data), toMaxWaitNanos(maxWait), &r.raw)
	return limiter.validateDecision(raw)
}

// Reserve reserves tokens from a shared or a named limit. Its errors are those of
// [Limiter.RunQuery], and leave nothing to settle.
func (r *Reservation) Reserve(
	ctx context.Context, l *Limiter, key Key, tokens uint64, maxWait time.Duration,
) (Decision, error) {
	if l.IsClosed() {
		return Decision{}, ErrClosed
	}
	if err := ctx.Err(); err != nil {
		return Decision{}, err
	}
	if l.tryLeaf(directLeaves.reserve[l.kind], key, tokens, &r.raw.decision) {
		r.limiter = l
		return convertDecision(&r.raw.decision), nil
	}
	return r.reserveWithCgo(ctx, l, key, tokens, maxWait)
}

// reserveWithCgo is the slow path of Reserve, which may wait for Redis.
func (r *Reservation) reserveWithCgo(
	ctx context.Context, l *Limiter, key Key, tokens uint64, maxWait time.Duration,
) (Decision, error) {
	started := C.bridge_start_reserve(l.packClaim(key, tokens), (*C.uint8_t)(key.Data), toMaxWaitNanos(maxWait), &r.raw)
	if started.is_unknown_limit {
		return Decision{}, ErrUnknownLimit
	}
	ownsMemory := started.owns_memory
	if started.query != 0 {
		if _, err := awaitQuery(ctx, started.query, waiters.acquire(), nil, true); err != nil {
			runtime.KeepAlive(l)
			return Decision{}, err
		}
		ownsMemory = C.bridge_take_reservation(started.query, l.packClaim(Key{}, 0), &r.raw)
	}
	r.setOwner(l, bool(ownsMemory))
	return convertDecision(&r.raw.decision), nil
}

// setOwner completes r, whose raw has just been written by a call on l.
func (r *Reservation) setOwner(l *Limiter, ownsMemory bool) {
	if ownsMemory {
		remote := &remoteReservation{owned: &Reservation{limiter: l, raw: r.raw}}
		remote.cleanup = runtime.AddCleanup(remote, (*Reservation).commit, remote.owned)
		r.remote = remote
	} else {
		r.limiter = l
	}
}

// SettleWithUsage runs Settle, and returns the usage of the reservation's key afterwards. Its
// errors are those of [Limiter.Usage].
func (r *Reservation) SettleWithUsage(ctx context.Context, actualCost uint64) ([]RuleUsage, error) {
	if remote := r.remote; remote != nil {
		remote.cleanup.Stop()
		defer runtime.KeepAlive(remote)
		return remote.owned.SettleWithUsage(ctx, actualCost)
	}
	if r.limiter == nil {
		return nil, nil
	}
	defer runtime.KeepAlive(r.limiter)
	query := C.bridge_start_settlement(&r.raw, C.uint64_t(actualCost))
	if _, err := awaitQuery(ctx, query, waiters.acquire(), r.limiter.closing, true); err != nil {
		return nil, err
	}
	return takeUsage(query)
}

// Settle ends the reservation at actualCost, which is 0 to cancel it. A second call does nothing.
func (r *Reservation) Settle(actualCost uint64) {
	if remote := r.remote; remote != nil {
		remote.cleanup.Stop()
		remote.owned.Settle(actualCost)
		runtime.KeepAlive(remote)
	} else if r.limiter != nil && !r.trySettle(actualCost) {
		C.limitry_settle(&r.raw, C.uint64_t(actualCost))
		runtime.KeepAlive(r.limiter)
	}
}

// commit ends the reservation, and leaves its tokens consumed.
func (r *Reservation) commit() { C.limitry_keep(&r.raw) }

// toMaxWaitNanos converts maxWait to nanoseconds. The maximum Duration becomes an unlimited wait.
func toMaxWaitNanos(maxWait time.Duration) C.uint64_t {
	if maxWait == math.MaxInt64 {
		return math.MaxUint64
	}
	return toNanos(maxWait)
}
