package simulate

/*
#cgo CXXFLAGS: -I${SRCDIR}/../../../../../capi/include
void* beginOneSided(const char* name, unsigned blocks, const void* argument, unsigned size);
int resumeOneSided(void* begun);
*/
import "C"

import (
	"slices"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/gpu/kernels"
)

// TrialNames are the kernels of tests/gpu/testdata/device.cu. This folder links to that and to the device header, so that Go
// sees their changes.
var TrialNames = []string{"passAround", "exchange", "ageExchange", "sumBFloat16", "maxInt32", "putAround", "awaitPut"}

// addOneSided checks the memory that a put's argument names, though not that of chunks or of the tests' kernels.
func addOneSided(all map[string]cudatest.Kernel) {
	for i, name := range slices.Concat(kernels.OneSidedNames, TrialNames) {
		text := (*C.char)(unsafe.Pointer(&[]byte(name + "\x00")[0]))
		all[name] = func(grid cuda.Grid, argument []byte, reachable func(cuda.Ptr, uint64) bool) func() cudatest.Progress {
			if i <= kernels.PutThroughHost {
				p := (*kernels.Put)(unsafe.Pointer(&argument[0]))
				ok := reachable(p.Status, 8) && reachable(p.BlocksDone, 4) && (p.Bytes == 0 || reachable(p.From, p.Bytes))
				if i == kernels.PutDirectly {
					ok = ok && reachable(p.Gate, 8) && (p.Bytes == 0 || reachable(cuda.Ptr(p.Offset), p.Bytes))
				}
				if !ok {
					return nil
				}
			}
			begun := C.beginOneSided(text, C.uint(grid.X), unsafe.Pointer(&argument[0]), C.uint(len(argument)))
			if begun == nil {
				panic("Go and C++ disagree on the argument of " + name)
			}
			return func() cudatest.Progress { return cudatest.Progress(C.resumeOneSided(begun)) }
		}
	}
}
