#include "textflag.h"
#include "funcdata.h"

// The frame is C's stack. Go's prologue makes sure that it exists, and C starts from its top.
TEXT ·Call(SB), 0, $32800-16
	NO_LOCAL_POINTERS
	MOVQ function+0(FP), AX
	MOVQ argument+8(FP), DI
	MOVQ SP, BX // C preserves it
	ADDQ $32784, SP
	ANDQ $~15, SP
	CALL AX
	MOVQ BX, SP
	RET
