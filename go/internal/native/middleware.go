package native

// #cgo noescape bridge_claim_covers
// #cgo nocallback bridge_claim_covers
// #cgo noescape bridge_count_refund
// #cgo nocallback bridge_count_refund
// #cgo noescape bridge_format_headers
// #cgo nocallback bridge_format_headers
// #include "bridge.h"
//
// static inline char *bridge_format_headers(bridge_claim packed, const uint8_t *bytes, uint64_t limit,
//                                           uint64_t remaining, uint32_t reset_s) {
//     const limitry_decision decision = {.has_limit = true, .limit = limit, .remaining = remaining, .reset_s = reset_s};
//     char *text;
//     limitry_format_headers(bridge_unpack_claim(&packed, bytes), &decision, &text);
//     return text;
// }
//
// static inline bool bridge_claim_covers(bridge_claim first, const uint8_t *first_bytes,
//                                        bridge_claim second, const uint8_t *second_bytes) {
//     const limitry_claim claims[] = {bridge_unpack_claim(&first, first_bytes), bridge_unpack_claim(&second, second_bytes)};
//     return limitry_claim_covers(&claims[0], &claims[1]);
// }
//
// static inline void bridge_count_refund(bridge_claim packed, const uint8_t *bytes, bool is_replaced) {
//     const limitry_claim claim = bridge_unpack_claim(&packed, bytes);
//     limitry_count_refund(&claim, is_replaced);
// }
import "C"

import "runtime"

// Covers reports whether a charge to key under l makes a charge to otherKey under other redundant.
func (l *Limiter) Covers(key Key, other *Limiter, otherKey Key) bool {
	if l.IsClosed() || other.IsClosed() {
		return false
	}
	isCovered := C.bridge_claim_covers(l.packClaim(key, 0), (*C.uint8_t)(key.Data), other.packClaim(otherKey, 0), (*C.uint8_t)(otherKey.Data))
	runtime.KeepAlive(l)
	runtime.KeepAlive(other)
	return bool(isCovered)
}

// FormatHeaders returns the response headers for the values of a call on key under a named limit,
// as lines of the form "Name: value\r\n".
func (l *Limiter) FormatHeaders(key Key, limit, remaining uint64, resetSeconds uint32) string {
	if l.IsClosed() {
		return ""
	}
	text := C.bridge_format_headers(l.packClaim(key, 0), (*C.uint8_t)(key.Data), C.uint64_t(limit), C.uint64_t(remaining), C.uint32_t(resetSeconds))
	runtime.KeepAlive(l)
	defer C.limitry_text_free(text)
	return C.GoString(text)
}

// CountRefund moves one call on key from allowed to cancelled in the metrics of a named limit, or
// with isReplaced, removes it.
func (l *Limiter) CountRefund(key Key, isReplaced bool) {
	if !l.IsClosed() {
		C.bridge_count_refund(l.packClaim(key, 0), (*C.uint8_t)(key.Data), C.bool(isReplaced))
		runtime.KeepAlive(l)
	}
}
