package device

// This file is the only code that maps other ranks' GPU memory into this process, and that unmaps it.

import "goccl/core/internal/cuda"

// PeerMemory is an allocation of another rank's.
type PeerMemory struct {
	Local bool // that rank is in this process

	// These serve a rank in this process.
	Base cuda.Ptr
	GPU  [16]byte

	// Handle serves a rank in another process.
	Handle cuda.Handle
}

// Mapping is another rank's allocation, where this rank's kernels can reach it. The zero value is closed.
//
// Opening a mapping is quick, and waits for no stream. Closing one waits for all of the process's GPU work, and so is safe only
// while no stream waits for another rank. Until then, memory that another process has freed stays allocated.
type Mapping struct {
	Addr cuda.Ptr

	imported     bool   // from a Handle
	virtualBytes uint64 // not zero if it is of virtual memory
}

// Map opens a mapping. In one process the address is the owner's, and the mapping does not keep the memory allocated.
func Map(gpu cuda.Context, peer PeerMemory) (Mapping, error) {
	if !peer.Local {
		addr, err := gpu.Import(&peer.Handle)
		if err != nil {
			return Mapping{}, err
		}
		return Mapping{Addr: addr, imported: true}, nil
	}
	if peer.GPU != gpu.Properties().UUID {
		if err := gpu.EnablePeerAccess(peer.GPU); err != nil {
			return Mapping{}, err
		}
	}
	return Mapping{Addr: peer.Base}, nil
}

// MapVirtual opens a mapping of virtual memory, at addresses that the caller has reserved.
func MapVirtual(gpu cuda.Context, at cuda.Ptr, export *cuda.VirtualExport) (Mapping, error) {
	if err := gpu.Map(at, export); err != nil {
		return Mapping{}, err
	}
	return Mapping{Addr: at, virtualBytes: export.Size}, nil
}

// Close does nothing the second time. It fails only if the context is lost.
func (m *Mapping) Close(gpu cuda.Context) error {
	open := *m
	*m = Mapping{}
	switch {
	case open.imported:
		return gpu.Unimport(open.Addr)
	case open.virtualBytes != 0:
		return gpu.Unmap(open.Addr, open.virtualBytes)
	default:
		return nil
	}
}
