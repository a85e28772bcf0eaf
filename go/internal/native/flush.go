package native

// #include "bridge.h"
import "C"

import (
	"context"
	"runtime"
	"time"
)

// flushInterval is the maximum time that a flush blocks in the library between checks of its
// context.
const flushInterval = 250 * time.Millisecond

// flushUntilDone calls flush until that reports success, the handle is closed, or ctx ends.
func flushUntilDone(
	ctx context.Context, flush func(timeout C.uint64_t, isFlushed *C.bool) C.limitry_status,
) error {
	for ctx.Err() == nil {
		timeout := flushInterval
		if deadline, ok := ctx.Deadline(); ok {
			timeout = min(timeout, max(time.Until(deadline), time.Millisecond))
		}
		var isFlushed C.bool
		if flush(toNanos(timeout), &isFlushed) != C.LIMITRY_STATUS_OK {
			return ErrClosed
		}
		if isFlushed {
			return nil
		}
	}
	return ctx.Err()
}

// Flush waits until Redis has the changes that were made before the call.
func (s *Store) Flush(ctx context.Context) error {
	defer runtime.KeepAlive(s)
	return flushUntilDone(ctx, func(timeout C.uint64_t, isFlushed *C.bool) C.limitry_status {
		return C.limitry_store_flush(s.raw(), timeout, isFlushed)
	})
}

// Flush is [Store.Flush] for the Redis that the rules name.
func (r *Registry) Flush(ctx context.Context) error {
	defer runtime.KeepAlive(r)
	return flushUntilDone(ctx, func(timeout C.uint64_t, isFlushed *C.bool) C.limitry_status {
		return C.limitry_registry_flush(r.raw(), timeout, isFlushed)
	})
}
