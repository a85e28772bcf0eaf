package native

// #cgo noescape limitry_leave
// #cgo nocallback limitry_leave
// #include "query.h"
import "C"

import (
	"context"
	"math"
	"runtime"
	"slices"
	"sync/atomic"
)

// An Entry holds the permit of one call in flight, if there is one. It must not be copied.
type Entry struct {
	// limiter keeps alive the native memory that raw points into.
	limiter *Limiter
	// An Entry holds a query, a permit in raw, or neither.
	query      *retainedQuery
	raw        C.limitry_entry
	isReleased atomic.Bool
}

// A retainedQuery is a query that holds an admission. The garbage collector frees one that is never
// released, because its lease would otherwise be renewed forever.
type retainedQuery struct {
	cleanup runtime.Cleanup
	owned   ownedQuery
}

// An ownedQuery is a native query, and the data that must outlive it.
type ownedQuery struct {
	query C.uintptr_t
	// limiters keeps alive the limiters that the query may borrow.
	limiters []*Limiter
}

func (q ownedQuery) free() {
	C.bridge_query_free(q.query)
	runtime.KeepAlive(q.limiters)
}

// retainQuery takes ownership of the query in result if the call was admitted. Otherwise it frees
// any query and returns nil.
func retainQuery(result QueryResult, limiters ...*Limiter) *retainedQuery {
	if result.query == 0 {
		return nil
	}
	owned := ownedQuery{result.query, slices.Clone(limiters)}
	if !result.Allowed() {
		owned.free()
		return nil
	}
	return newRetainedQuery(owned)
}

func newRetainedQuery(owned ownedQuery) *retainedQuery {
	retained := &retainedQuery{owned: owned}
	retained.cleanup = runtime.AddCleanup(retained, ownedQuery.free, owned)
	return retained
}

// release frees the query, after refunding its tokens if shouldRefund is true.
func (k *retainedQuery) release(shouldRefund bool) {
	k.cleanup.Stop()
	if shouldRefund {
		C.bridge_query_refund(k.owned.query)
	}
	k.owned.free()
	runtime.KeepAlive(k)
}

// UnlimitedDecision returns the decision for a call to which no rule that counts tokens applies.
func UnlimitedDecision() Decision { return Decision{Remaining: math.MaxUint64, Verdict: Allow} }

// TryEnter tries to admit a call on the fast path. If the verdict is Invalid, e holds no permit.
func (e *Entry) TryEnter(l *Limiter, key Key, tokens uint64) (Decision, HeaderValues) {
	if l.IsClosed() || !l.tryLeaf(allLeaves.enter[l.kind], key, tokens, &e.raw.decision) {
		return Decision{}, HeaderValues{}
	}
	e.limiter = l
	// Close may have reset the key during the call, so the decision cannot be trusted.
	if l.IsClosed() {
		releasePermit(&e.raw.permit, e.limiter)
		return Decision{}, HeaderValues{}
	}
	return convertDecision(&e.raw.decision), convertHeaderValues(&e.raw.decision)
}

// Enter admits a call on the slow path. Its result and errors are those of [Limiter.RunQuery].
func (e *Entry) Enter(ctx context.Context, l *Limiter, key Key, tokens uint64) (QueryResult, error) {
	result, err := l.RunQuery(ctx, enter, key, tokens, 0)
	e.query = retainQuery(result, l)
	return result, err
}

// Release releases the permit. It may be called any number of times, from any goroutine.
func (e *Entry) Release() {
	if (e.query == nil && !bool(e.raw.permit.admitted)) || e.isReleased.Swap(true) {
		return
	}
	if retained := e.query; retained != nil {
		retained.release(false)
	} else {
		releasePermit(&e.raw.permit, e.limiter)
	}
}

// releasePermit releases a permit that points at the native memory of limiter.
func releasePermit(permit *C.limitry_permit, limiter *Limiter) {
	if !trySucceed(permit) {
		C.limitry_leave(permit, Success, nil)
	}
	runtime.KeepAlive(limiter)
}
