//go:build linux && amd64 && go1.27 && !go1.28 && !race && !msan && !asan && !limitry_cgo

package leaf

import "unsafe"

// isSupported is true for the platforms and Go versions on which direct calls have been tested.
const isSupported = true

// Call runs the C function at address function, with the arguments first and second, on this
// goroutine's stack, and returns its one-byte result. The function must not allocate, call the OS
// or use more than [MaxStackBytes] of stack.
//
//go:noescape
func Call(function uintptr, first, second unsafe.Pointer) uint8

// Run is like [Call], for a function of type limitry_run_leaf, which has six arguments and two
// results.
//
//go:noescape
func Run(function uintptr, handle, keyData unsafe.Pointer, keyLength, keyKind, tokens uint64, decision unsafe.Pointer) (attempt uint8, remaining uint64)
