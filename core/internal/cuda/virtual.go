package cuda

// Virtual memory. The driver shares it as a file descriptor, so its Handle says where to fetch that.

// #include "shim.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"sync"
	"unsafe"

	"goccl/internal/fdpass"
	"goccl/internal/fork"
)

const pinnedOnDevice, asFile, onDevice, readWrite = 1, 1, 1, 3

// virtualHandle is the contents of a Handle of virtual memory. The driver's own handles begin with an address, which cannot equal
// the mark.
type virtualHandle struct {
	mark   [8]byte
	passed fdpass.Handle
	size   [8]byte
}

var virtualMark = [8]byte([]byte("goccl vm"))

func virtualHandleOf(h *Handle) *virtualHandle { return (*virtualHandle)(unsafe.Pointer(h)) }

// virtual is the process's state. No driver call is made under its lock.
var virtual = struct {
	sync.RWMutex
	made        uint64
	allocations map[Ptr]*allocation
	exports     map[fdpass.Handle]export
}{allocations: map[Ptr]*allocation{}, exports: map[fdpass.Handle]export{}}

// allocation is from AllocVirtual.
type allocation struct {
	id, size uint64
	exports  map[*context]*VirtualExport // each lasts until the memory is freed or its context is closed
}

type export struct {
	memory C.Object
	file   fork.File
}

// findVirtual returns a zero id if base is not the start of an allocation.
func findVirtual(base Ptr) (id, size uint64) {
	virtual.RLock()
	defer virtual.RUnlock()
	if a := virtual.allocations[base]; a != nil {
		return a.id, a.size
	}
	return 0, 0
}

func forgetVirtual(base Ptr) (size uint64, ours bool) {
	virtual.Lock()
	a := virtual.allocations[base]
	delete(virtual.allocations, base)
	virtual.Unlock()
	if a == nil {
		return 0, false
	}
	for c, l := range a.exports {
		c.Unexport(l)
	}
	return a.size, true
}

func (c *context) AllocVirtual(bytes int) (Ptr, error) {
	properties := C.AllocationProperties{kind: pinnedOnDevice, handleKinds: asFile, locationKind: onDevice, device: c.device}
	var granule C.size_t
	if err := check("cuMemGetAllocationGranularity", C.gocclMemGetAllocationGranularity(&granule, &properties, 0)); err != nil {
		return 0, err
	}
	unit := max(uint64(granule), Granule)
	size := (uint64(bytes) + unit - 1) / unit * unit
	var memory C.Object
	if err := check("cuMemCreate", C.gocclMemCreate(&memory, C.size_t(size), &properties, 0)); err != nil {
		return 0, err
	}
	defer C.gocclMemRelease(memory) // the mapping holds it
	at, err := c.reserveFor(size, func(at Ptr) error { return c.place(at, size, memory) })
	if err != nil {
		return 0, err
	}
	c.openToPeers(at, size)
	virtual.Lock()
	defer virtual.Unlock()
	virtual.made++
	virtual.allocations[at] = &allocation{id: 1<<63 | virtual.made, size: size, exports: map[*context]*VirtualExport{}}
	return at, nil
}

// openToPeers does for virtual memory what EnablePeerAccess does for plain.
func (c *context) openToPeers(at Ptr, size uint64) {
	for ordinal := range (driver{}).Count() {
		var peer, can C.int
		if C.gocclDeviceGet(&peer, C.int(ordinal)) == 0 && peer != c.device && C.gocclDeviceCanAccessPeer(&can, peer, c.device) == 0 && can != 0 {
			_ = grant(at, size, peer) // a GPU in exclusive use by another process refuses
		}
	}
}

func grant(at Ptr, size uint64, device C.int) error {
	access := C.Access{locationKind: onDevice, device: device, flags: readWrite}
	return check("cuMemSetAccess", C.gocclMemSetAccess(C.uint64_t(at), C.size_t(size), &access, 1))
}

func (c *context) place(at Ptr, size uint64, memory C.Object) error {
	if err := check("cuMemMap", C.gocclMemMap(C.uint64_t(at), C.size_t(size), 0, memory, 0)); err != nil {
		return err
	}
	err := grant(at, size, c.device)
	if err != nil {
		_ = c.Unmap(at, size)
	}
	return err
}

func (c *context) reserveFor(size uint64, fill func(Ptr) error) (Ptr, error) {
	at, err := c.Reserve(size)
	if err != nil {
		return 0, err
	}
	if err := fill(at); err != nil {
		_ = c.Unreserve(at, size)
		return 0, err
	}
	return at, nil
}

func (c *context) release(at Ptr, size uint64) error {
	return cmp.Or(c.Unmap(at, size), c.Unreserve(at, size))
}

func (c *context) Reserve(bytes uint64) (Ptr, error) {
	var at C.uint64_t
	err := check("cuMemAddressReserve", C.gocclMemAddressReserve(&at, C.size_t(bytes), Granule, 0, 0))
	return Ptr(at), err
}

func (c *context) Unreserve(at Ptr, bytes uint64) error {
	return check("cuMemAddressFree", C.gocclMemAddressFree(C.uint64_t(at), C.size_t(bytes)))
}

func (c *context) Unmap(at Ptr, bytes uint64) error {
	return check("cuMemUnmap", C.gocclMemUnmap(C.uint64_t(at), C.size_t(bytes)))
}

func (c *context) ExportVirtual(addr Ptr) (l VirtualExport, err error) {
	var (
		memory C.Object
		base   C.uint64_t
		size   C.size_t
		fd     C.int
	)
	if err := check("cuMemGetAddressRange", C.gocclMemGetAddressRange(&base, &size, C.uint64_t(addr))); err != nil {
		return l, err
	}
	if err := check("cuMemRetainAllocationHandle", C.gocclMemRetainAllocationHandle(&memory, C.uint64_t(addr))); err != nil {
		return l, err
	}
	if err := check("cuMemExportToShareableHandle", C.gocclMemExportToShareableHandle(&fd, memory, asFile, 0)); err != nil {
		C.gocclMemRelease(memory)
		return l, err
	}
	file, v := fork.Adopt(int(fd)), virtualHandleOf(&l.Handle)
	if v.passed, err = fdpass.Export(file); err != nil {
		file.Close()
		C.gocclMemRelease(memory)
		return l, err
	}
	l.Base, l.Size, v.mark = Ptr(base), uint64(size), virtualMark
	binary.LittleEndian.PutUint64(v.size[:], l.Size)
	virtual.Lock()
	defer virtual.Unlock()
	virtual.exports[v.passed] = export{memory, file}
	return l, nil
}

func (c *context) Unexport(l *VirtualExport) {
	passed := virtualHandleOf(&l.Handle).passed
	virtual.Lock()
	exported, ok := virtual.exports[passed]
	delete(virtual.exports, passed)
	virtual.Unlock()
	if ok {
		fdpass.Revoke(passed)
		exported.file.Close()
		C.gocclMemRelease(exported.memory)
	}
}

func (c *context) Map(at Ptr, l *VirtualExport) error {
	passed := virtualHandleOf(&l.Handle).passed
	virtual.RLock()
	exported, own := virtual.exports[passed]
	virtual.RUnlock()
	if own {
		return c.place(at, l.Size, exported.memory)
	}
	file, err := fdpass.Import(passed)
	if err != nil {
		return err
	}
	defer file.Close()
	var memory C.Object
	if err := check("cuMemImportFromShareableHandle", C.gocclMemImportFromShareableHandle(&memory, C.intptr_t(file.FD), asFile)); err != nil {
		return err
	}
	defer C.gocclMemRelease(memory)
	return c.place(at, l.Size, memory)
}

// exportVirtual gets the file descriptor at once, so that the goroutine which later hands it to an importer makes no driver call.
func (c *context) exportVirtual(base Ptr) (Handle, error) {
	l, err := c.ExportVirtual(base)
	if err != nil {
		return Handle{}, err
	}
	kept := &l
	virtual.Lock()
	a := virtual.allocations[base]
	if a != nil {
		kept = cmp.Or(a.exports[c], kept)
		a.exports[c] = kept
	}
	virtual.Unlock()
	if a == nil || kept != &l {
		c.Unexport(&l)
	}
	return kept.Handle, nil
}

func (c *context) unexportAll() {
	var exports []*VirtualExport
	virtual.Lock()
	for _, a := range virtual.allocations {
		if l := a.exports[c]; l != nil {
			exports = append(exports, l)
			delete(a.exports, c)
		}
	}
	virtual.Unlock()
	for _, l := range exports {
		c.Unexport(l)
	}
}

func (c *context) importVirtual(h *Handle) (Ptr, error) {
	l := VirtualExport{Handle: *h, Size: binary.LittleEndian.Uint64(virtualHandleOf(h).size[:])}
	at, err := c.reserveFor(l.Size, func(at Ptr) error { return c.Map(at, &l) })
	if err == nil {
		c.imported[at] = l.Size
	}
	return at, err
}
