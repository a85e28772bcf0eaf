package native

// #cgo noescape bridge_start_outgoing
// #cgo nocallback bridge_start_outgoing
// #include "query.h"
import "C"

import (
	"context"
	"math"
	"runtime"
	"time"
	"unsafe"
)

// WaitForGuard waits for a permit in g's bulkhead for host, and then for claim unless that is nil.
// It leaves part of timeLeft for the work. If mustEnter is true, the caller must call
// [Permit.EnterOutgoing], which also records the guard's refusal. Otherwise err is as for
// [Limiter.RunQuery], or is nil if the key is invalid.
func (a *Admission) WaitForGuard(
	ctx context.Context, g *GuardHandle, host string, claim *Claim, timeLeft time.Duration,
) (result QueryResult, mustEnter bool, err error) {
	if g == nil || (claim != nil && claim.Limiter.IsClosed()) {
		return result, false, ErrClosed
	}
	if err := waiters.start(); err != nil {
		return result, false, err
	}
	var limit C.uintptr_t
	var closing <-chan struct{}
	if claim == nil {
		claim = new(Claim)
	} else {
		limit, closing = claim.Limiter.address(), claim.Limiter.closing
	}
	key := claim.Key
	query := C.bridge_start_outgoing(C.uintptr_t(uintptr(g.pointer)), (*C.char)(unsafe.Pointer(unsafe.StringData(host))),
		C.size_t(len(host)), limit, (*C.uint8_t)(key.Data), C.uint64_t(key.First), C.uint64_t(key.Second), C.uint32_t(key.Kind),
		C.uint64_t(claim.Tokens), toMaxWaitNanos(timeLeft))
	runtime.KeepAlive(g)
	runtime.KeepAlive(claim.Limiter)
	if query == 0 {
		return result, false, nil
	}
	result, err = awaitQuery(ctx, query, waiters.acquire(), closing, true)
	if result.query != 0 {
		a.query = newRetainedQuery(ownedQuery{query: query})
	}
	return result, err == nil, err
}

// ReserveRetry returns the delay before the next attempt of a call to host, or 0 if there is none.
func (g *GuardHandle) ReserveRetry(host string, attemptCount int, retryAfter, timeLeft time.Duration) time.Duration {
	defer runtime.KeepAlive(g)
	var delay C.uint64_t
	data, length := toCText(host)
	C.limitry_guard_reserve_retry((*C.limitry_guard)(g.raw()), data, length, clampToUint32(attemptCount),
		toNanos(retryAfter), toNanos(timeLeft), &delay)
	return toDuration(delay)
}

// ParseRetryAfter returns how long a response with status and those header values asks for a pause.
func ParseRetryAfter(status int, retryAfter, date string) time.Duration {
	var pause C.uint64_t
	retryAfterData, retryAfterLength := toCText(retryAfter)
	dateData, dateLength := toCText(date)
	C.limitry_parse_retry_after(C.uint16_t(min(max(status, 0), math.MaxUint16)),
		retryAfterData, retryAfterLength, dateData, dateLength, &pause)
	return toDuration(pause)
}

func toCText(text string) (*C.char, C.size_t) {
	return (*C.char)(unsafe.Pointer(unsafe.StringData(text))), C.size_t(len(text))
}
