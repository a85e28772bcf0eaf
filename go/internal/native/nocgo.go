//go:build !cgo

package native

// This name is undefined, so the compiler's error tells the user how to enable cgo.
var _ = limitry_needs_cgo__set_CGO_ENABLED_to_1_and_install_a_C_compiler
