package native

// #cgo noescape bridge_start_query
// #cgo nocallback bridge_start_query
// #include "query.h"
import "C"

import (
	"cmp"
	"context"
	"math"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"
)

// A QueryResult is a decision and, after Admit, its header values. After TakeUpTo, Limit is the
// number of tokens granted.
type QueryResult struct {
	Decision
	HeaderValues
	// query is the native query that holds a reservation or a permit, or 0.
	query C.uintptr_t
}

func convertQueryResult(raw *C.bridge_query_result) QueryResult {
	values := HeaderValues{uint64(raw.limit), uint32(raw.reset_s), uint32(raw.retry_after_s), bool(raw.has_limit)}
	return QueryResult{Decision: unpackDecision(raw.decision), HeaderValues: values}
}

// roundTripCount counts the queries that are waiting for Redis, except those that may also sleep.
var roundTripCount atomic.Int32

// RunQuery runs operation for key and waits for the result, which is zero for an invalid key. Its
// error is ErrClosed, ErrUnknownLimit or that of ctx.
func (l *Limiter) RunQuery(
	ctx context.Context, operation Operation, key Key, tokens uint64, maxWait time.Duration,
) (QueryResult, error) {
	if l.IsClosed() {
		return QueryResult{}, ErrClosed
	}
	if err := ctx.Err(); err != nil {
		return QueryResult{}, err
	}
	// A query may borrow its limiter.
	defer runtime.KeepAlive(l)
	raw := C.bridge_start_query(C.uintptr_t(uintptr(l.pointer)), l.kind, C.uint32_t(operation), (*C.uint8_t)(key.Data),
		C.uint64_t(key.First), C.uint64_t(key.Second), C.uint32_t(key.Kind), C.uint64_t(tokens), toMaxWaitNanos(maxWait))
	query := C.uintptr_t(raw.query_or_sleep_ns)
	shouldRetain := operation == enter || operation == waitToEnter || operation == usage
	switch {
	case bool(raw.is_unknown_limit):
		return QueryResult{}, ErrUnknownLimit
	case query == 0 && l.IsClosed():
		// The call may have seen a key that Close had just reset.
		return QueryResult{}, ErrClosed
	case query == 0:
		return convertQueryResult(&raw), nil
	case !l.MayBeShared():
		return awaitQuery(ctx, query, new(waiter), l.closing, shouldRetain)
	case operation == Wait || operation == Admit || shouldRetain:
		return awaitQuery(ctx, query, waiters.acquire(), l.closing, shouldRetain)
	}
	defer roundTripCount.Add(-1)
	w := waiters.acquire()
	// One goroutine in the process may block its thread, and make the round trip itself.
	w.mayBlock = roundTripCount.Add(1) == 1
	return awaitQuery(ctx, query, w, nil, false)
}

// awaitQuery polls query until it has a result, or closing or ctx is done. It sleeps in Go, so it
// holds no thread. It frees query, unless query completes and shouldRetain is true.
func awaitQuery(
	ctx context.Context, query C.uintptr_t, w *waiter, closing <-chan struct{}, shouldRetain bool,
) (QueryResult, error) {
	defer waiters.release(w)
	for {
		raw := C.bridge_query_poll(query, C.uintptr_t(uintptr(unsafe.Pointer(w.notifier))), w.tag, C.bool(w.mayBlock), C.bool(shouldRetain))
		w.mayBlock = false
		if raw.query_or_sleep_ns == 0 {
			result := convertQueryResult(&raw)
			if shouldRetain {
				result.query = query
			}
			if raw.is_unknown_limit {
				return result, ErrUnknownLimit
			}
			return result, nil
		}
		if w.timer == nil {
			w.timer = time.NewTimer(time.Hour)
		}
		w.timer.Reset(time.Duration(min(uint64(raw.query_or_sleep_ns), math.MaxInt64)))
		select {
		case <-w.wakeUp:
			continue
		case <-w.timer.C:
			continue
		case <-closing:
		case <-ctx.Done():
		}
		C.bridge_query_free(query)
		return QueryResult{}, cmp.Or(ctx.Err(), ErrClosed)
	}
}
