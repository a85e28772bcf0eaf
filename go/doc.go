// Package limitry limits rates without locks: token bucket, leaky bucket, fixed window and sliding
// window, for one limit or for millions of keys. It also guards calls to dependencies: see [Guard].
//
// The decisions are made by a Rust library, linked statically through cgo. A check makes one native
// call and allocates nothing. Every type is safe for concurrent use, and its native memory is freed
// by the garbage collector. The collector does not know the size of that memory, so a service that
// replaces large limiters should call [KeyedLimiter.Close].
package limitry
