package native

// #cgo noescape bridge_try_enter
// #cgo nocallback bridge_try_enter
// #cgo noescape bridge_take_claim_reservation
// #cgo nocallback bridge_take_claim_reservation
// #include "query.h"
import "C"

import (
	"context"
	"fmt"
	"runtime"
	"time"
	"unsafe"
)

// An Admission holds the tokens and permits that one request has acquired from one or more named
// limits. Only one goroutine may use it at a time, and it must not be copied.
type Admission struct {
	// If limiter is not nil, raw holds a reservation that owns no memory, and possibly a permit.
	// Both point into the limiter's native memory.
	limiter *Limiter
	raw     C.limitry_reserved_entry
	// query holds the admission if the fast path did not, and is otherwise nil.
	query *retainedQuery
	// takenClaims has a bit for each claim whose reservation has been moved out.
	takenClaims uint64
}

// Enter admits a call of cost tokens for key under l. Its result and errors are those of
// [Limiter.RunQuery].
func (a *Admission) Enter(ctx context.Context, l *Limiter, key Key, tokens uint64) (QueryResult, error) {
	if ctx.Err() == nil && a.tryEnter(l, key, tokens) {
		a.limiter = l
		if l.IsClosed() {
			a.Release(false)
			return QueryResult{}, ErrClosed
		}
		out := &a.raw.reservation.decision
		return QueryResult{Decision: convertDecision(out), HeaderValues: convertHeaderValues(out)}, nil
	}
	result, err := l.RunQuery(ctx, enter, key, tokens, 0)
	a.query = retainQuery(result, l)
	return result, err
}

// WaitToEnter is like Enter, but waits up to maxWait for the tokens and for a permit.
func (a *Admission) WaitToEnter(
	ctx context.Context, l *Limiter, key Key, tokens uint64, maxWait time.Duration,
) (QueryResult, error) {
	result, err := l.RunQuery(ctx, waitToEnter, key, tokens, maxWait)
	a.query = retainQuery(result, l)
	return result, err
}

// tryEnter enters without creating a query, and reports whether a.raw has the decision.
func (a *Admission) tryEnter(l *Limiter, key Key, tokens uint64) bool {
	if l.IsClosed() {
		return false
	}
	return l.tryLeaf(allLeaves.enterReserved, key, tokens, &a.raw.reservation.decision) ||
		bool(C.bridge_try_enter(l.address(), (*C.uint8_t)(key.Data), C.uint64_t(key.First), C.uint64_t(key.Second),
			C.uint32_t(key.Kind), C.uint64_t(tokens), &a.raw.reservation))
}

// EnterAll is like Enter, for all the claims in batch or none. limiters has the limiter of each
// claim.
func (a *Admission) EnterAll(
	ctx context.Context, batch *ClaimBatch, limiters []*Limiter,
) (result QueryResult, err error) {
	for _, l := range limiters {
		if l.IsClosed() {
			return result, ErrClosed
		}
	}
	switch {
	case ctx.Err() != nil:
		return result, ctx.Err()
	case len(limiters) == 0:
		return QueryResult{Decision: UnlimitedDecision()}, nil
	case len(limiters) > MaxClaims:
		return result, fmt.Errorf("%w: the request has %d limits, expected at most %d", ErrSettings, len(limiters), MaxClaims)
	}
	raw := C.bridge_start_all(unsafe.SliceData(batch.claims), C.size_t(len(batch.claims)), batch.keyBytes(), true)
	switch {
	case bool(raw.is_unknown_limit):
		err = ErrUnknownLimit
	case raw.query_or_sleep_ns == 0:
		result = convertQueryResult(&raw)
	default:
		result, err = awaitQuery(ctx, C.uintptr_t(raw.query_or_sleep_ns), waiters.acquire(), limiters[0].closing, true)
	}
	a.query = retainQuery(result, limiters...)
	runtime.KeepAlive(limiters)
	return result, err
}

// TakeReservation moves the reservation of the first claim on limit that still has one into the
// zero value out, and returns its decision. isFound is false if there is no such claim.
func (a *Admission) TakeReservation(limit *Limiter, out *Reservation) (_ Decision, isFound bool) {
	limiters := []*Limiter{a.limiter}
	if a.query != nil {
		limiters = a.query.owned.limiters
	}
	for index, limiter := range limiters {
		if a.takenClaims&(1<<index) != 0 || !limit.IsSameLimit(limiter) {
			continue
		}
		a.takenClaims |= 1 << index
		ownsMemory := false
		if a.query != nil {
			claim := limiter.packClaim(Key{}, 0)
			ownsMemory = bool(C.bridge_take_claim_reservation(a.query.owned.query, C.size_t(index), claim, &out.raw))
			runtime.KeepAlive(a.query)
		} else {
			out.raw, a.raw.reservation = a.raw.reservation, C.limitry_reservation{}
		}
		out.setOwner(limiter, ownsMemory)
		return convertDecision(&out.raw.decision), true
	}
	return Decision{}, false
}

// GetClaimCount returns the number of claims in an admission that the slow path has made.
func (a *Admission) GetClaimCount() int {
	if a.query == nil {
		return 0
	}
	return len(a.query.owned.limiters)
}

// GetClaimHeaders returns the header values of the claim with that index in an admission from
// EnterAll. It has none if every limit has plain headers.
func (a *Admission) GetClaimHeaders(index int) QueryResult {
	raw := C.bridge_get_claim_headers(a.query.owned.query, C.size_t(index))
	runtime.KeepAlive(a.query)
	return convertQueryResult(&raw)
}

// Release ends the call in flight. If shouldRefund is true, its tokens are refunded too.
func (a *Admission) Release(shouldRefund bool) {
	if retained := a.query; retained != nil {
		retained.release(shouldRefund)
	} else if a.limiter != nil {
		if shouldRefund {
			C.limitry_settle(&a.raw.reservation, 0)
		}
		if a.raw.permit.admitted {
			releasePermit(&a.raw.permit, a.limiter)
		}
	}
	a.query, a.limiter = nil, nil
}
