package reducetest

/*
#include "../mode.h"
*/
import "C"

import "runtime"

// Mode is a value of the register that controls floating-point arithmetic.
type Mode uint64

// HostileModes returns, by name, modes that an application may leave on its thread.
func HostileModes() map[string]Mode {
	if runtime.GOARCH == "arm64" {
		return map[string]Mode{
			"flush to zero": 1<<24 | 1<<19, "default NaN": 1 << 25, "alternative float16": 1 << 26,
			"round up": 1 << 22, "round down": 2 << 22, "round to zero": 3 << 22,
		}
	}
	const masked = 0x1f80
	return map[string]Mode{
		"flush to zero": masked | 1<<15, "subnormals are zero": masked | 1<<6, "trap everything": 0,
		"round down": masked | 1<<13, "round up": masked | 2<<13, "round to zero": masked | 3<<13,
	}
}

// InMode runs f on a thread in the given mode, and reports whether f left that mode alone. As a mode may trap, f must
// not allocate: the garbage collector computes with floats.
func InMode(mode Mode, f func()) (kept bool) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer C.set_mode(C.get_mode())
	C.set_mode(C.fp_mode(mode))
	before := C.get_mode() // the CPU may lack some of the bits
	f()
	return C.get_mode() == before
}
