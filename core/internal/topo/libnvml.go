package topo

// This file calls NVML through dlsym. Package go-nvml leaves its symbols undefined, so a library that linked it could not be
// loaded under LD_BIND_NOW. The tests check these declarations against a fake that is compiled with NVIDIA's header.

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdlib.h>

// nvmlPciInfo_t
typedef struct {
  char legacyBusId[16];
  unsigned domain, bus, device, deviceId, subsystemId;
  char busId[32];
} PciInfo;

// There is one of these for each signature, since Go cannot call through a pointer. An nvmlDevice_t is pointer-sized and opaque.
static int callPlain(void* f) { return ((int (*)(void))f)(); }
static int callFind(void* f, const char* name, size_t* device) { return ((int (*)(const char*, size_t*))f)(name, device); }
static int callMode(void* f, size_t device, unsigned* current, unsigned* pending) {
  return ((int (*)(size_t, unsigned*, unsigned*))f)(device, current, pending);
}
static int callLink(void* f, size_t device, unsigned link, void* out) {
  return ((int (*)(size_t, unsigned, void*))f)(device, link, out);
}
*/
import "C"

import (
	"slices"
	"strings"
	"unsafe"

	"goccl/core/internal/cuda"
)

// Values of nvmlReturn_t.
const nvmlSuccess, nvmlInvalidArgument, nvmlNotSupported = 0, 2, 3

// nvmlFunctions are the entry points that goccl calls. Every driver for CUDA 12 has them all.
type nvmlFunctions struct {
	init, shutdown, byUUID, byBusID, migMode, linkState, remotePCI, remoteType unsafe.Pointer
}

// loadNVML never unloads the library: the application may use it too, and it starts threads.
func loadNVML(library string) (_ nvmlFunctions, ok bool) {
	path := C.CString(library)
	defer C.free(unsafe.Pointer(path))
	handle := C.dlopen(path, C.RTLD_LAZY|C.RTLD_LOCAL)
	if handle == nil {
		return nvmlFunctions{}, false
	}
	var found []unsafe.Pointer
	find := func(name string) unsafe.Pointer {
		text := C.CString(name)
		defer C.free(unsafe.Pointer(text))
		function := C.dlsym(handle, text)
		found = append(found, function)
		return function
	}
	functions := nvmlFunctions{
		init:       find("nvmlInit_v2"),
		shutdown:   find("nvmlShutdown"),
		byUUID:     find("nvmlDeviceGetHandleByUUID"),
		byBusID:    find("nvmlDeviceGetHandleByPciBusId_v2"),
		migMode:    find("nvmlDeviceGetMigMode"),
		linkState:  find("nvmlDeviceGetNvLinkState"),
		remotePCI:  find("nvmlDeviceGetNvLinkRemotePciInfo_v2"),
		remoteType: find("nvmlDeviceGetNvLinkRemoteDeviceType"),
	}
	return functions, !slices.Contains(found, nil)
}

// queryNVML leaves NVML as it found it. NVML counts its initialisations, so the application's own use is not disturbed.
func queryNVML(library string, gpu gpuIdentity) linkAnswer {
	nvml, ok := loadNVML(library)
	if !ok {
		return linkAnswer{}
	}
	result := C.callPlain(nvml.init)
	if result != nvmlSuccess {
		return linkAnswer{}
	}
	defer C.callPlain(nvml.shutdown)

	name := (&cuda.Device{UUID: gpu.uuid}).Name()
	device, found := findDevice(nvml.byUUID, name)
	if !found {
		_, isInstance := findDevice(nvml.byUUID, strings.Replace(name, "GPU-", "MIG-", 1))
		if isInstance {
			return linkAnswer{known: true}
		}
		device, found = findDevice(nvml.byBusID, gpu.busID)
	}
	if !found {
		return linkAnswer{}
	}
	return nvml.links(device)
}

func findDevice(function unsafe.Pointer, name string) (device C.size_t, found bool) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	result := C.callFind(function, text, &device)
	return device, result == nvmlSuccess
}

func (nvml *nvmlFunctions) links(device C.size_t) linkAnswer {
	const enabled, switchType = 1, 2

	// A MIG instance's bus id finds the whole GPU, whose links the instance cannot use.
	var current, pending C.uint
	result := C.callMode(nvml.migMode, device, &current, &pending)
	if result == nvmlSuccess && current == enabled {
		return linkAnswer{known: true}
	}
	if result != nvmlSuccess && result != nvmlNotSupported {
		return linkAnswer{}
	}

	failed := false
	links := CountLinks(func(index int) (state LinkState) {
		var active, kind C.uint
		result := C.callLink(nvml.linkState, device, C.uint(index), unsafe.Pointer(&active))
		// An unsupported or invalid link is one that the GPU does not have.
		failed = failed || result != nvmlNotSupported && result != nvmlInvalidArgument && result != nvmlSuccess
		state.Active = result == nvmlSuccess && active == enabled
		if !state.Active {
			return state
		}
		var pci C.PciInfo
		result = C.callLink(nvml.remotePCI, device, C.uint(index), unsafe.Pointer(&pci))
		if result == nvmlSuccess {
			state.Remote = PCIAddress(uint32(pci.domain), uint32(pci.bus), uint32(pci.device))
		}
		result = C.callLink(nvml.remoteType, device, C.uint(index), unsafe.Pointer(&kind))
		state.TypeIsKnown, state.IsSwitch = result == nvmlSuccess, kind == switchType
		return state
	})
	return linkAnswer{links: links, known: links != nil || !failed}
}
