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
	return allocate(core.AllocCUDA, out, bytes)
}

//export goHostAlloc
func goHostAlloc(out *unsafe.Pointer, bytes C.size_t) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return allocate(core.AllocHost, out, bytes)
}

func allocate(alloc func(int) (unsafe.Pointer, error), out *unsafe.Pointer, bytes C.size_t) C.Status {
	if out == nil {
		return report(badArgument("the pointer for the memory is NULL"))
	}
	addr, err := alloc(int(min(bytes, math.MaxInt)))
	*(*uintptr)(unsafe.Pointer(out)) = uintptr(addr)
	return report(err)
}

//export goMemFree
func goMemFree(addr unsafe.Pointer) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(core.FreeCUDA(addr))
}

//export goHostFree
func goHostFree(addr unsafe.Pointer) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	return report(core.FreeHost(addr))
}

// registrationsMade numbers registrations across all communicators, so that one given to the wrong communicator is
// refused.
var registrationsMade atomic.Uint64

//export goCommRegister
func goCommRegister(handle C.gocclComm, addr unsafe.Pointer, bytes C.size_t, out *C.gocclRegistration) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if out == nil {
		return report(badArgument("the pointer for the registration is NULL"))
	}
	if addr == nil && bytes > 0 {
		return report(badArgument("the buffer is NULL"))
	}
	c, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	deregister, err := live.Register(memoryAt(addr, int(min(bytes, math.MaxInt)), core.Uint8, core.IsCUDA(addr)))
	if err != nil {
		return report(err)
	}
	*out = C.gocclRegistration(registrationsMade.Add(1))
	c.registrations.Store(*out, deregister)
	return 0
}

//export goCommDeregister
func goCommDeregister(handle C.gocclComm, registration C.gocclRegistration) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	c, err := comms.get(uint64(handle))
	if err != nil || registration == 0 {
		return report(err)
	}
	deregister, found := c.registrations.LoadAndDelete(registration)
	if !found {
		return report(newError(core.ErrInvalidUsage, "this communicator has no such registration"))
	}
	deregister.(func())()
	return 0
}
