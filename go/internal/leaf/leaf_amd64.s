//go:build linux && go1.27 && !go1.28 && !race && !msan && !asan && !limitry_cgo

#include "funcdata.h"

// The prologue of each function in this file allocates a frame, which the C function at AX uses as
// its stack. The runtime does not preempt a goroutine here or in foreign code, so nothing scans or
// moves the stack during the call. The frame has MaxStackBytes bytes, plus 64 for alignment. A C
// function preserves BX, and needs a 16-byte aligned stack.
#define CALL_ON_FRAME \
	MOVQ SP, BX       \
	LEAQ 2616(SP), R10 \
	ANDQ $~15, R10    \
	MOVQ R10, SP      \
	CALL AX           \
	MOVQ BX, SP

// func Call(function uintptr, first, second unsafe.Pointer) uint8
TEXT ·Call(SB), 0, $2624-25
	NO_LOCAL_POINTERS
	MOVQ function+0(FP), AX
	MOVQ first+8(FP), DI
	MOVQ second+16(FP), SI
	CALL_ON_FRAME
	MOVB AX, ret+24(FP)
	RET

// func Run(function uintptr, handle, keyData unsafe.Pointer, keyLength, keyKind, tokens uint64, decision unsafe.Pointer) (attempt uint8, remaining uint64)
TEXT ·Run(SB), 0, $2624-72
	NO_LOCAL_POINTERS
	MOVQ function+0(FP), AX
	MOVQ handle+8(FP), DI
	MOVQ keyData+16(FP), SI
	MOVQ keyLength+24(FP), DX
	MOVQ keyKind+32(FP), CX
	MOVQ tokens+40(FP), R8
	MOVQ decision+48(FP), R9
	CALL_ON_FRAME
	MOVB AX, attempt+56(FP)
	MOVQ DX, remaining+64(FP)
	RET
