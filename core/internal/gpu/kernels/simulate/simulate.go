package simulate

/*
#cgo CXXFLAGS: -std=c++17 -O1 -fno-strict-aliasing -Wall -Wextra -Wno-unknown-pragmas
int simulate(const char* name, unsigned x, unsigned y, const void* argument, unsigned size);
*/
import "C"

import (
	"slices"
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/reduce"
)

// Kernels returns every kernel by name.
func Kernels() map[string]cudatest.Kernel {
	all := map[string]cudatest.Kernel{}
	addPeerKernels(all)
	addOneSided(all)
	for i, name := range kernels.Names {
		text := (*C.char)(unsafe.Pointer(&[]byte(name + "\x00")[0]))
		all[name] = func(grid cuda.Grid, argument []byte, reachable func(cuda.Ptr, uint64) bool) func() cudatest.Progress {
			raw := unsafe.Pointer(&argument[0])
			return func() cudatest.Progress {
				if !inBounds(kernels.Kernel(i), grid, raw, reachable) {
					return cudatest.Ended
				}
				progress := C.simulate(text, C.uint(grid.X), C.uint(grid.Y), raw, C.uint(len(argument)))
				if progress < 0 {
					panic("kernels.go and kernels.cu disagree on " + name)
				}
				return cudatest.Progress(progress)
			}
		}
	}
	return all
}

func inBounds(
	kernel kernels.Kernel, grid cuda.Grid, argument unsafe.Pointer, reachable func(cuda.Ptr, uint64) bool,
) bool {
	ok := true
	need := func(bytes uint64, addrs ...cuda.Ptr) {
		for _, addr := range addrs {
			ok = ok && reachable(addr, bytes)
		}
	}
	needUnlessZero := func(addrs ...cuda.Ptr) {
		need(4, slices.DeleteFunc(addrs, func(addr cuda.Ptr) bool { return addr == 0 })...)
	}
	switch kernel {
	case kernels.GuardStream:
		g := (*kernels.Guard)(argument)
		needUnlessZero(g.Flag, g.Hold.State)
	case kernels.OpenGate:
		g := (*kernels.Gate)(argument)
		need(4, g.Active, g.Failed, g.Decision)
	case kernels.RaiseFlags:
		s := (*kernels.Signal)(argument)
		need(4, s.Active, s.Failed)
		need(4, s.Flags[:s.Count]...)
		needUnlessZero(s.Hold.State)
	case kernels.QuantizeFloat16, kernels.QuantizeBFloat16, kernels.QuantizeFloat32:
		q := (*kernels.Quantize)(argument)
		need(uint64(q.Stride)*uint64(q.Ranks), q.Sent, q.Received)
		needUnlessZero(q.Feedback)
	case kernels.StampTime:
		s := (*kernels.Stamps)(argument)
		need(8, s.At[:s.Count]...)
	default:
		w := (*kernels.Work)(argument)
		if s := &w.SingleBlock; s.Count > 0 {
			need(4, s.Active, s.Failed)
			needUnlessZero(s.Hold.State)
			need(4, s.Flags[:s.Count]...)
			if !ok || atomic.LoadUint32((*uint32)(unsafe.Pointer(uintptr(s.Failed)))) != 0 {
				break
			}
		} else {
			need(8, w.Decision)
			if !ok || *(*uint64)(unsafe.Pointer(uintptr(w.Decision))) == w.Refusal {
				break
			}
		}
		words := 1 + int(w.Sources) + int(w.Destinations)
		for i := range grid.Y * words {
			if bytes := w.Table[i-i%words]; i%words > int(w.Sources) && kernel > kernels.Swap {
				need(bytes<<w.Widening, cuda.Ptr(w.Table[i]))
			} else if i%words != 0 {
				need(bytes, cuda.Ptr(w.Table[i]))
			}
		}
		for source := range int(w.Sources) {
			if w.Op == reduce.PreMulSum && kernel > kernels.Swap && w.FactorIsAddress>>source&1 != 0 {
				need(1, cuda.Ptr(w.Table[kernels.TableWords-int(w.Sources)+source]))
			}
		}
	}
	return ok
}
