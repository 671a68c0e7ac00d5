package main

// #include "bridge.h"
import "C"

import (
	"math"
	"sync/atomic"
	"unsafe"

	"goccl/core"
)

//export goMemAlloc
func goMemAlloc(out *unsafe.Pointer, bytes C.size_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if out == nil {
		return report(badArgument("the pointer for the memory is NULL"))
	}
	addr, err := core.AllocCUDA(int(min(bytes, math.MaxInt)))
	*(*uintptr)(unsafe.Pointer(out)) = uintptr(addr)
	return report(err)
}

//export goMemFree
func goMemFree(addr unsafe.Pointer) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(core.FreeCUDA(addr))
}

// registrationsMade numbers registrations across communicators, so that none is taken for another's. They hold nothing:
// the GPU path maps a buffer when a call first uses it, and keeps it mapped until it is freed.
var registrationsMade atomic.Uintptr

//export goNcclRegister
func goNcclRegister(handle C.gocclComm, registration *C.uintptr_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err == nil {
		*registration = C.uintptr_t(registrationsMade.Add(1))
		c.nccl.registrations.Store(*registration, nil)
	}
	return report(err)
}

//export goNcclDeregister
func goNcclDeregister(handle C.gocclComm, registration C.uintptr_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err != nil {
		return report(err)
	}
	if _, found := c.nccl.registrations.LoadAndDelete(registration); !found && registration != 0 {
		return report(refuse(core.ErrInvalidUsage, "this communicator has no such registration"))
	}
	return 0
}
