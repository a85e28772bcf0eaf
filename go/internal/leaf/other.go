//go:build !(linux && amd64 && go1.27 && !go1.28 && !race && !msan && !asan && !limitry_cgo)

package leaf

import "unsafe"

const isSupported = false

// Call returns 0 without running the function.
func Call(uintptr, unsafe.Pointer, unsafe.Pointer) uint8 { return 0 }

// Run returns 0 without running the function.
func Run(_ uintptr, _, _ unsafe.Pointer, _, _, _ uint64, _ unsafe.Pointer) (uint8, uint64) {
	return 0, 0
}
