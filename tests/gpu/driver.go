//go:build gpu

package gpu

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

typedef uintptr_t A;

// Every function that the tests use takes only integers and pointers, and ignores any beyond its own.
static int invoke(const char* name, const A* a) {
	void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
	int (*function)(A, A, A, A, A, A, A, A, A, A, A) = driver ? dlsym(driver, name) : NULL;
	return function ? function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]) : -1;
}
*/
import "C"

import (
	"fmt"
	"time"
	"unsafe"
)

// illegalAddress is the driver's error once a failed call has trapped.
const illegalAddress = 700

// try calls a function of the driver by name. The tests play the application, so they share no code with goccl.
//
//go:uintptrescapes
func try(name string, arguments ...uintptr) int {
	var all [11]C.A
	for i, argument := range arguments {
		all[i] = C.A(argument)
	}
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return int(C.invoke(text, &all[0]))
}

//go:uintptrescapes
func cu(name string, arguments ...uintptr) {
	if code := try(name, arguments...); code == -1 {
		panic("these tests need an NVIDIA GPU, but no driver has " + name)
	} else if code != 0 {
		panic(fmt.Sprintf("%s failed with CUDA error %d", name, code))
	}
}

// get calls a function whose first parameter receives its result.
//
//go:uintptrescapes
func get(name string, arguments ...uintptr) uintptr {
	result := (*uintptr)(C.calloc(1, 8))
	defer C.free(unsafe.Pointer(result))
	cu(name, append([]uintptr{uintptr(unsafe.Pointer(result))}, arguments...)...)
	return *result
}

const spinPTX = `.version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
  .reg .u64 end, now;
  .reg .pred early;
  ld.param.u64 end, [nanoseconds];
  mov.u64 now, %globaltimer;
  add.u64 end, end, now;
again:
  mov.u64 now, %globaltimer;
  setp.lt.u64 early, now, end;
  @early bra again;
  ret;
}` + "\x00"

// stream is a stream of the first GPU.
type stream struct{ handle, spin uintptr }

// newStream also makes the GPU current on this thread, to which the goroutine must be locked.
func newStream() stream {
	const nonBlocking = 1
	cu("cuInit", 0)
	cu("cuCtxSetCurrent", get("cuDevicePrimaryCtxRetain", 0))
	module := get("cuModuleLoadData", uintptr(unsafe.Pointer(unsafe.StringData(spinPTX))))
	spin := get("cuModuleGetFunction", module, uintptr(unsafe.Pointer(unsafe.StringData("spin\x00"))))
	return stream{get("cuStreamCreate", nonBlocking), spin}
}

func (s stream) another() stream { return stream{get("cuStreamCreate", 1), s.spin} }
func (s stream) finish()         { cu("cuStreamSynchronize", s.handle) }
func (s stream) idle() bool      { return try("cuStreamQuery", s.handle) == 0 }

// delay keeps the stream busy.
func (s stream) delay(d time.Duration) {
	arguments := (*[2]uintptr)(C.malloc(16))
	defer C.free(unsafe.Pointer(arguments))
	arguments[0], arguments[1] = uintptr(unsafe.Pointer(&arguments[1])), uintptr(d)
	cu("cuLaunchKernel", s.spin, 1, 1, 1, 1, 1, 1, 0, s.handle, uintptr(unsafe.Pointer(arguments)), 0)
}

func (s stream) upload(to uintptr, data []byte) {
	cu("cuMemcpyAsync", to, uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)), s.handle)
	s.finish()
}

// download waits for the stream first, so that it never waits inside a copy, where other threads could not launch.
func (s stream) download(from uintptr, bytes int) []byte {
	data := make([]byte, bytes)
	s.finish()
	cu("cuMemcpyAsync", uintptr(unsafe.Pointer(unsafe.SliceData(data))), from, uintptr(bytes), s.handle)
	s.finish()
	return data
}

// graph is an executable graph.
type graph uintptr

// capture uses the strictest mode, as torch does.
func (s stream) capture(record func()) graph {
	const global = 0
	cu("cuStreamBeginCapture_v2", s.handle, global)
	record()
	var template uintptr
	cu("cuStreamEndCapture", s.handle, uintptr(unsafe.Pointer(&template)))
	defer cu("cuGraphDestroy", template)
	return graph(get("cuGraphInstantiateWithFlags", template, 0))
}

func (g graph) replay(s stream) { cu("cuGraphLaunch", uintptr(g), s.handle) }
func (g graph) destroy()        { cu("cuGraphExecDestroy", uintptr(g)) }

// memory is a way to allocate. Only plain memory can be exported.
type memory int

const (
	plain memory = iota
	virtual
	pooled
	managed
	pinned
	memories
)

func (m memory) String() string {
	return [...]string{"plain", "virtual", "pooled", "managed", "pinned"}[m]
}

func (s stream) allocate(m memory, bytes int) (addr uintptr, free func()) {
	size := uintptr(bytes)
	switch m {
	case virtual:
		return allocateVirtual(size)
	case pooled:
		addr = get("cuMemAllocAsync", size, s.handle)
		return addr, func() { cu("cuMemFreeAsync", addr, s.handle) }
	case pinned:
		addr = get("cuMemAllocHost_v2", size)
		return addr, func() { cu("cuMemFreeHost", addr) }
	case managed:
		addr = get("cuMemAllocManaged", size, 1)
	default:
		addr = get("cuMemAlloc_v2", size)
	}
	return addr, func() { cu("cuMemFree_v2", addr) }
}

// allocateVirtual maps two pieces side by side, as torch's expandable segments do.
func allocateVirtual(bytes uintptr) (uintptr, func()) {
	const granule = 2 << 20
	half := (bytes/2 + granule) / granule * granule
	properties := [8]uint32{1, 0, 1} // pinned, not shareable, on device 0
	access := [3]uint32{1, 0, 3}     // device 0 reads and writes
	addr := get("cuMemAddressReserve", 2*half, 0, 0, 0)
	for i := range uintptr(2) {
		piece := get("cuMemCreate", half, uintptr(unsafe.Pointer(&properties)), 0)
		cu("cuMemMap", addr+i*half, half, 0, piece, 0)
		cu("cuMemRelease", piece)
	}
	cu("cuMemSetAccess", addr, 2*half, uintptr(unsafe.Pointer(&access)), 1)
	return addr, func() {
		cu("cuMemUnmap", addr, half)
		cu("cuMemUnmap", addr+half, half)
		cu("cuMemAddressFree", addr, 2*half)
	}
}

// usedMiB is the memory in use on the GPU, by all processes.
func usedMiB() int {
	var free, total uintptr
	cu("cuMemGetInfo_v2", uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return int(total-free) >> 20
}
