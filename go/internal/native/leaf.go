package native

// #cgo noescape bridge_call_leaf
// #cgo nocallback bridge_call_leaf
// #cgo noescape bridge_roll_back
// #cgo nocallback bridge_roll_back
// #include "bridge.h"
//
// /* Returns whether `code` is linked statically. In a shared library, thread-local access needs a call. */
// static bool bridge_is_in_executable(uintptr_t code) {
// #ifdef __linux__
//     extern const char __executable_start[] __attribute__((weak)), etext[] __attribute__((weak));
//     return __executable_start && code >= (uintptr_t)__executable_start && code < (uintptr_t)etext;
// #else
//     return false;
// #endif
// }
import "C"

import (
	"runtime"
	"time"
	"unsafe"

	"limitry/internal/leaf"
)

const (
	kindCount         = len(C.limitry_leaves{}.run)
	operationCount    = len(C.limitry_leaves{}.run[0])
	maxLeafStackBytes = C.LIMITRY_MAX_LEAF_STACK_BYTES

	// This constant overflows, and so does not compile, if leaf.Call reserves less stack than the
	// library needs.
	_ = uint(leaf.MaxStackBytes - maxLeafStackBytes)
)

// leafAddresses has the addresses of the library's leaf functions. A function that is missing has
// address 0.
type leafAddresses struct {
	run                                           [kindCount][operationCount]uintptr
	enter, reserve, settle                        [kindCount]uintptr
	enterReserved, allowAt, enterBreaker, succeed uintptr
	acquireShedderPermit, releaseShedderPermit    uintptr
}

var (
	// directLeaves are the functions that may run on a goroutine's stack: all of allLeaves, or
	// none.
	directLeaves leafAddresses
	allLeaves    leafAddresses
)

// findLeaves returns the library's leaf functions, and whether their stack bound is proven for this
// program.
func findLeaves() (found leafAddresses, areProven bool) {
	table := &C.limitry_get_shortcuts().leaves
	for kind := range kindCount {
		for operation, function := range table.run[kind] {
			found.run[kind][operation] = uintptr(unsafe.Pointer(function))
		}
		found.enter[kind] = uintptr(unsafe.Pointer(table.enter[kind]))
		found.reserve[kind] = uintptr(unsafe.Pointer(table.reserve[kind]))
		found.settle[kind] = uintptr(unsafe.Pointer(table.settle[kind]))
	}
	found.enterReserved = uintptr(unsafe.Pointer(table.enter_reserved))
	found.allowAt = uintptr(unsafe.Pointer(table.allow_at))
	found.enterBreaker = uintptr(unsafe.Pointer(table.enter_breaker))
	found.succeed = uintptr(unsafe.Pointer(table.succeed))
	found.acquireShedderPermit = uintptr(unsafe.Pointer(table.acquire_shedder_permit))
	found.releaseShedderPermit = uintptr(unsafe.Pointer(table.release_shedder_permit))
	return found, bool(table.are_proven && C.bridge_is_in_executable(C.uintptr_t(found.succeed)))
}

// HeaderValues are the fields of a [QueryResult] for the HTTP headers. Go keeps a struct of up to
// four fields in registers.
type HeaderValues struct {
	Limit             uint64
	Reset, RetryAfter uint32
	HasLimit          bool
}

// TryRun runs a Check, Peek or Wait operation without cgo if it can. Otherwise a single or keyed
// limiter runs a Check or Peek through cgo. If the verdict is Invalid, nothing was consumed or the
// limiter is closed.
func (l *Limiter) TryRun(operation Operation, key Key, tokens uint64) Decision {
	if l.IsClosed() {
		return Decision{}
	}
	function := directLeaves.run[l.kind][operation]
	if function == 0 {
		return l.runWithCgo(operation, key, tokens)
	}
	data, length := unsafe.Pointer(key.Data), key.First
	var address [2]uint64
	if key.Kind == Address {
		address = [2]uint64{key.First, key.Second}
		data, length = unsafe.Pointer(&address), uint64(unsafe.Sizeof(address))
	}
	var out C.limitry_decision
	attempt, remaining := leaf.Run(function, l.pointer, data, length, uint64(key.Kind), tokens, unsafe.Pointer(&out))
	if attempt == C.LIMITRY_ATTEMPT_INTERRUPTED {
		l.rollBack(key, tokens, &out)
	}
	// Close may have reset the key during the call, so the decision cannot be trusted.
	if l.IsClosed() {
		return Decision{}
	}
	if attempt == C.LIMITRY_ATTEMPT_ADMITTED {
		return Decision{Remaining: remaining, Verdict: Allow}
	}
	if attempt == C.LIMITRY_ATTEMPT_COMPLETED {
		return convertDecision(&out)
	}
	return l.runWithCgo(operation, key, tokens)
}

// TryAdmit runs an Admit without cgo, if it can. If its decision is Invalid, nothing was consumed,
// or the limiter is closed.
func (l *Limiter) TryAdmit(key Key, tokens uint64) (Decision, HeaderValues) {
	if l.IsClosed() {
		return Decision{}, HeaderValues{}
	}
	function := directLeaves.run[l.kind][Admit]
	if function == 0 {
		return Decision{}, HeaderValues{}
	}
	data, length := unsafe.Pointer(key.Data), key.First
	var address [2]uint64
	if key.Kind == Address {
		address = [2]uint64{key.First, key.Second}
		data, length = unsafe.Pointer(&address), uint64(unsafe.Sizeof(address))
	}
	var out C.limitry_decision
	attempt, _ := leaf.Run(function, l.pointer, data, length, uint64(key.Kind), tokens, unsafe.Pointer(&out))
	if attempt == C.LIMITRY_ATTEMPT_COMPLETED && !l.IsClosed() {
		return convertDecision(&out), convertHeaderValues(&out)
	}
	if attempt == C.LIMITRY_ATTEMPT_INTERRUPTED {
		l.rollBack(key, tokens, &out)
	}
	return Decision{}, HeaderValues{}
}

// tryAllowAt is the fast path of AllowAt, without cgo. If isCompleted is false, nothing was
// consumed.
func (l *Limiter) tryAllowAt(cost uint64, sinceEpoch time.Duration) (isAllowed, isCompleted bool) {
	if directLeaves.allowAt == 0 || l.pointer == nil {
		return false, false
	}
	request := C.limitry_timed_cost{cost: C.uint64_t(cost), unix_ns: toNanos(sinceEpoch)}
	attempt := leaf.Call(directLeaves.allowAt, l.pointer, unsafe.Pointer(&request))
	runtime.KeepAlive(l)
	return attempt == C.LIMITRY_ATTEMPT_ADMITTED, attempt != C.LIMITRY_ATTEMPT_MISSED
}

// tryLeaf calls the leaf function at address function, which may be 0, and reports whether it
// completed. If it did not, nothing was consumed. out is the first field of the function's output.
// If direct calls are disabled, the call goes through cgo.
func (l *Limiter) tryLeaf(function uintptr, key Key, tokens uint64, out *C.limitry_decision) bool {
	if function == 0 {
		return false
	}
	if directLeaves.succeed == 0 {
		return l.tryLeafWithCgo(function, key, tokens, out)
	}
	var claim C.limitry_claim
	var address [2]uint64
	claim.handle, claim.kind, claim.tokens = l.pointer, l.kind, C.uint64_t(tokens)
	claim.key.data, claim.key.len, claim.key.kind = unsafe.Pointer(key.Data), C.uint64_t(key.First), C.uint32_t(key.Kind)
	if key.Kind == Address {
		address[0], address[1] = key.First, key.Second
		claim.key.data, claim.key.len = unsafe.Pointer(&address), C.uint64_t(unsafe.Sizeof(address))
	}
	attempt := leaf.Call(function, unsafe.Pointer(&claim), unsafe.Pointer(out))
	if attempt == C.LIMITRY_ATTEMPT_INTERRUPTED {
		l.rollBack(key, tokens, out)
	}
	return attempt == C.LIMITRY_ATTEMPT_COMPLETED
}

func (l *Limiter) tryLeafWithCgo(function uintptr, key Key, tokens uint64, out *C.limitry_decision) bool {
	isCompleted := C.bridge_call_leaf(C.uintptr_t(function), l.packClaim(key, tokens), (*C.uint8_t)(key.Data), out)
	runtime.KeepAlive(l)
	return bool(isCompleted)
}

// rollBack refunds the tokens that an interrupted leaf function consumed for key. out is that
// function's output.
func (l *Limiter) rollBack(key Key, tokens uint64, out *C.limitry_decision) {
	C.bridge_roll_back(l.packClaim(key, tokens), (*C.uint8_t)(key.Data), *out)
	runtime.KeepAlive(l)
}

// convertDecision converts out to a Decision, with the same layout of details as
// bridge_pack_decision.
func convertDecision(out *C.limitry_decision) Decision {
	// With | instead of +, the compiler would merge the loads of two bytes that were stored
	// separately, which stalls the processor.
	details := uint32(out.refused_by) + uint32(out.source)<<8 + uint32(out.reason)<<16 + uint32(out.refusing_rule)<<24 +
		uint32(*(*uint8)(unsafe.Pointer(&out.would_refuse)))<<31
	return Decision{uint64(out.remaining), toDuration(out.wait_ns), uint32(out.verdict), details}
}

func convertHeaderValues(out *C.limitry_decision) HeaderValues {
	return HeaderValues{uint64(out.limit), uint32(out.reset_s), uint32(out.retry_after_s), bool(out.has_limit)}
}

// tryEnter enters a breaker without cgo, if it can.
func (p *Permit) tryEnter() bool {
	return directLeaves.enterBreaker != 0 && leaf.Call(directLeaves.enterBreaker, p.guard.pointer, unsafe.Pointer(&p.raw)) != 0
}

// trySucceed releases a breaker's or a limit's permit without cgo, if it can.
func trySucceed(permit *C.limitry_permit) bool {
	return directLeaves.succeed != 0 && leaf.Call(directLeaves.succeed, unsafe.Pointer(permit), nil) != 0
}

// trySettle settles the reservation at actualCost without cgo, and reports whether it could.
func (r *Reservation) trySettle(actualCost uint64) bool {
	function := directLeaves.settle[r.limiter.kind]
	return function != 0 && leaf.Call(function, unsafe.Pointer(&r.raw), unsafe.Pointer(&actualCost)) != 0
}
