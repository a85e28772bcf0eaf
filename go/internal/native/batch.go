package native

// #cgo noescape bridge_check_all
// #cgo nocallback bridge_check_all
// #cgo noescape bridge_check_batch
// #cgo nocallback bridge_check_batch
// #cgo noescape bridge_start_all
// #cgo nocallback bridge_start_all
// #include "query.h"
import "C"

import (
	"context"
	"slices"
	"sync"
	"unsafe"
)

// MaxBatchSize returns the maximum number of keys to pass to the library in one call.
func (l *Limiter) MaxBatchSize() int {
	if l.MayBeShared() {
		return 2048
	}
	return C.BRIDGE_MAX_STACK_BATCH
}

// maxPooledBytes is the largest key buffer that the pool retains, so that the memory for one huge
// key is freed.
const maxPooledBytes = 1 << 20

// A ClaimBatch holds copies of the claims for one call, because cgo forbids passing an array of Go
// pointers.
type ClaimBatch struct {
	claims    []C.bridge_claim
	bytes     []byte
	decisions []C.bridge_decision
	// The initial storage of claims, bytes and decisions, so that a new batch is one allocation.
	inlineClaims    [MaxClaims]C.bridge_claim
	inlineBytes     [1024]byte
	inlineDecisions [C.BRIDGE_MAX_STACK_BATCH]C.bridge_decision
}

var batchPool = sync.Pool{New: func() any {
	b := new(ClaimBatch)
	b.claims, b.bytes, b.decisions = b.inlineClaims[:0], b.inlineBytes[:0], b.inlineDecisions[:0]
	return b
}}

// NewClaimBatch returns an empty batch from the pool.
func NewClaimBatch() *ClaimBatch { return batchPool.Get().(*ClaimBatch) }

// Release returns the batch to the pool.
func (b *ClaimBatch) Release() {
	b.claims = b.claims[:0]
	b.bytes = b.bytes[:0]
	if cap(b.bytes) <= maxPooledBytes {
		batchPool.Put(b)
	}
}

// Add appends a copy of c. The caller must keep c.Limiter alive.
func (b *ClaimBatch) Add(c *Claim) {
	b.claims = slices.Grow(b.claims, 1)[:len(b.claims)+1]
	packed := &b.claims[len(b.claims)-1]
	c.packInto(packed)
	if c.Key.Kind == Bytes {
		packed.words[1] = C.uint64_t(len(b.bytes))
		b.bytes = append(b.bytes, unsafe.Slice(c.Key.Data, c.Key.First)...)
	}
}

func (b *ClaimBatch) keyBytes() *C.uint8_t { return (*C.uint8_t)(unsafe.SliceData(b.bytes)) }

// CheckAll consumes the tokens of all the claims, or of none. If mayBeShared is true, it waits for
// Redis in Go, and its error is ErrUnknownLimit or that of ctx.
func (b *ClaimBatch) CheckAll(ctx context.Context, mayBeShared bool) (Decision, error) {
	claims, count := unsafe.SliceData(b.claims), C.size_t(len(b.claims))
	if !mayBeShared {
		return unpackDecision(C.bridge_check_all(claims, count, b.keyBytes())), nil
	}
	raw := C.bridge_start_all(claims, count, b.keyBytes(), false)
	if raw.is_unknown_limit {
		return Decision{}, ErrUnknownLimit
	}
	if raw.query_or_sleep_ns == 0 {
		return unpackDecision(raw.decision), nil
	}
	result, err := awaitQuery(ctx, C.uintptr_t(raw.query_or_sleep_ns), waiters.acquire(), nil, false)
	return result.Decision, err
}

// MayBeShared reports whether l is a shared or a named limit.
func (l *Limiter) MayBeShared() bool { return l != nil && l.owner != nil }

// CheckEach checks the claims, at least one, in order against l, and empties the batch. Its error
// is ErrClosed or ErrUnknownLimit.
func (b *ClaimBatch) CheckEach(l *Limiter) (err error) {
	b.decisions = slices.Grow(b.decisions[:0], len(b.claims))[:len(b.claims)]
	status := C.bridge_check_batch(&b.claims[0], C.size_t(len(b.claims)), b.keyBytes(), &b.decisions[0])
	isClosed := l.IsClosed()
	if isClosed || status != C.LIMITRY_STATUS_OK {
		clear(b.decisions)
	}
	if status == C.LIMITRY_STATUS_UNKNOWN_LIMIT {
		err = ErrUnknownLimit
	} else if isClosed {
		err = ErrClosed
	}
	b.claims, b.bytes = b.claims[:0], b.bytes[:0]
	return err
}

// Decision returns the decision at index from the last CheckEach.
func (b *ClaimBatch) Decision(index int) Decision { return unpackDecision(b.decisions[index]) }
