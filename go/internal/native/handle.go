// Package native is the only package that calls the limitry library. Its only logic is the
// ownership of native memory.
package native

// #include <stdlib.h>
// #include "bridge.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"unsafe"

	"limitry/internal/leaf"
)

// The errors that package limitry exports.
var (
	ErrRule     = errors.New("limitry: invalid rule")
	ErrClosed   = errors.New("limitry: the handle is closed or uninitialized")
	ErrStore    = errors.New("limitry: invalid store configuration")
	ErrSettings = errors.New("limitry: invalid settings")

	ErrUnknownLimit = errors.New("limitry: unknown limit")
	ErrUnavailable  = errors.New("limitry: Redis did not reply")
)

func init() {
	// bridge.h has checked the header's interface ID at compile time. This checks the linked
	// library's.
	if C.limitry_interface_id() != C.BRIDGE_INTERFACE_ID {
		panic("limitry: the liblimitry.a in this program is of another version than the Go module: " +
			"run `make install` from the module's source")
	}
	found, areProven := findLeaves()
	allLeaves = found
	if areProven && leaf.IsEnabled() {
		directLeaves = found
	}
}

// A handle owns native memory, which is freed only when the handle is unreachable. Every call keeps
// its handle alive until it returns, so no order of calls can access freed memory.
type handle struct {
	pointer unsafe.Pointer
	closed  atomic.Bool
}

// setPointer stores pointer, and arranges for free to be called on it when h is unreachable.
func (h *handle) setPointer(pointer unsafe.Pointer, free func(unsafe.Pointer)) {
	h.pointer = pointer
	runtime.AddCleanup(h, free, pointer)
}

// pointerIfOpen returns the native pointer, or nil if h is closed. The library rejects nil.
func (h *handle) pointerIfOpen() unsafe.Pointer {
	if h.closed.Load() {
		return nil
	}
	return h.pointer
}

// LibraryChecksum makes this package change when the library does, because Go relinks a program
// only if a package has changed.
const LibraryChecksum = C.LIMITRY_ARCHIVES

// callWithStrings runs call with texts as C strings followed by a nil pointer, and converts its
// status to an error. If one of texts contains a NUL byte, the error wraps kind.
func callWithStrings(
	kind error, texts []string, call func([]*C.char, *C.limitry_error) C.limitry_status,
) error {
	raw := make([]*C.char, len(texts)+1)
	for i, text := range texts {
		if offset := strings.IndexByte(text, 0); offset >= 0 {
			// The text is not quoted, because it may be a URL with a password.
			return fmt.Errorf("%w: a string argument has a NUL byte at offset %d, expected none", kind, offset)
		}
		raw[i] = C.CString(text)
		defer C.free(unsafe.Pointer(raw[i]))
	}
	var errorBuffer C.limitry_error
	return convertStatus(call(raw, &errorBuffer), &errorBuffer)
}

// convertStatus returns the Go error for status, with the message in errorBuffer, or nil on
// success.
func convertStatus(status C.limitry_status, errorBuffer *C.limitry_error) error {
	switch status {
	case C.LIMITRY_STATUS_OK:
		return nil
	case C.LIMITRY_STATUS_NULL:
		return ErrClosed
	case C.LIMITRY_STATUS_BAD_RULE:
		return fmt.Errorf("%w: %s", ErrRule, C.GoString(&errorBuffer.message[0]))
	case C.LIMITRY_STATUS_BAD_ARGUMENT:
		return fmt.Errorf("%w: %s", ErrSettings, C.GoString(&errorBuffer.message[0]))
	case C.LIMITRY_STATUS_BAD_STORE:
		return fmt.Errorf("%w: %s", ErrStore, C.GoString(&errorBuffer.message[0]))
	case C.LIMITRY_STATUS_UNKNOWN_LIMIT:
		return fmt.Errorf("%w: %s", ErrUnknownLimit, C.GoString(&errorBuffer.message[0]))
	default:
		return fmt.Errorf("limitry: %s", C.GoString(&errorBuffer.message[0]))
	}
}
