package core

import (
	"context"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/rma"
)

// CurrentGPU is the GPU of the calling thread's CUDA context, or else the first.
func CurrentGPU() (int, error) { return cuda.CurrentDevice() }

// AllocCUDA returns memory on the current GPU. A window of such memory is symmetric: kernels can address all of the team's.
func AllocCUDA(bytes int) (unsafe.Pointer, error) {
	if bytes < 1 || bytes > maxBytes {
		return nil, fault.New(fault.InvalidArgument, "cannot allocate %d bytes", bytes)
	}
	addr, err := cuda.Allocate(bytes)
	return unsafe.Pointer(uintptr(addr)), err
}

// FreeCUDA waits for the process's work on that GPU, and frees what [AllocCUDA] returned.
func FreeCUDA(addr unsafe.Pointer) error { return cuda.Release(cuda.Ptr(uintptr(addr))) }

// Team tells of the consecutive ranks, on this host, whose symmetric windows this one's kernels can address: its own place
// among them, and their number. That is the same for every team.
func (c *Comm) Team() (rank, size int) {
	team := c.gpu.RMA().Team
	return c.Rank() - team.First, team.Size
}

func (w *Window) onGPU() (*rma.Window, error) {
	if w.closed.Load() {
		return nil, fault.New(fault.InvalidArgument, "the window has been deregistered")
	}
	if w.cuda == nil {
		return nil, fault.New(fault.InvalidArgument, "the window is not CUDA memory")
	}
	return w.cuda, nil
}

// Pointer is the address on this rank's GPU of a byte in a team member's part of a symmetric window.
func (w *Window) Pointer(teamRank, offset int) (unsafe.Pointer, error) {
	window, err := w.onGPU()
	if err != nil {
		return nil, err
	}
	addr, err := window.Pointer(teamRank)
	if err != nil {
		return nil, err
	}
	if size := w.sizes[w.teamFirst+teamRank]; offset < 0 || offset >= size {
		return nil, fault.New(fault.InvalidArgument, "offset %d is outside the window, which has %d bytes on rank %d", offset, size, w.teamFirst+teamRank)
	}
	return unsafe.Pointer(uintptr(addr) + uintptr(offset)), nil
}

// KernelArgument is the bytes of the window's gocclDeviceWindow.
func (w *Window) KernelArgument() ([]byte, error) {
	window, err := w.onGPU()
	if err != nil {
		return nil, err
	}
	return window.Argument(), nil
}

// NCCLHandle is the ncclWindow_t that kernels written for NCCL take, or zero for host memory.
func (w *Window) NCCLHandle() uintptr {
	if w.cuda == nil {
		return 0
	}
	return uintptr(w.cuda.NCCLHandle())
}

// DeviceRequirements is what the kernels of a [DeviceComm] use. docs/reference/device-api.md explains each.
type DeviceRequirements struct {
	Barriers                    int
	Exchanges, Slots            int // low-latency all-to-alls, and the 8-byte values that each takes for one rank
	Contexts, Signals, Counters int // for puts from kernels

	NCCLBytes int // zeroed symmetric memory, for kernels written for NCCL
	GPU       int // which the communicator takes if it has none yet; only this may differ between ranks
}

// DeviceComm lets kernels that include goccl_device.h communicate.
type DeviceComm struct{ device *rma.DeviceComm }

// NewDeviceComm must be called by every rank, in one order with its windows.
func (c *Comm) NewDeviceComm(ctx context.Context, r DeviceRequirements) (*DeviceComm, error) {
	if err := c.pause.Admit(); err != nil {
		return nil, err
	}
	device, err := c.gpu.RMA().NewDeviceComm(ctx, rma.Requirements{
		Barriers: int64(r.Barriers), Exchanges: int64(r.Exchanges), Slots: int64(r.Slots), NCCLBytes: int64(r.NCCLBytes),
		Contexts: int64(r.Contexts), Signals: int64(r.Signals), Counters: int64(r.Counters),
	}, r.GPU)
	if err != nil {
		return nil, c.members.Result(err)
	}
	return &DeviceComm{device}, nil
}

// KernelArgument is the bytes of its gocclDeviceComm.
func (d *DeviceComm) KernelArgument() []byte { return d.device.Argument() }

// NCCLArgument is the bytes of an ncclDevComm of NCCL 2.28.9, which has so many barriers at the start of its NCCLBytes.
func (d *DeviceComm) NCCLArgument(barriers int) []byte { return d.device.NCCLArgument(barriers) }

// Destroy frees it, as does [Comm.Destroy]. This rank's kernels that use it must have finished.
func (d *DeviceComm) Destroy() { d.device.Destroy() }
