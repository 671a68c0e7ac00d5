package simulate

import (
	"reflect"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/gpu/kernels"
)

func TestGoAndTheKernelsAgreeOnSizes(t *testing.T) {
	for i, structure := range []any{
		new(kernels.Header), new(kernels.Credit), new(kernels.Connection), new(kernels.Status), new(kernels.MessagePlaces),
		new(kernels.MessageState), new(kernels.Report), new(kernels.Message), new(kernels.Runs), new(kernels.Step), new(kernels.Handshakes),
		new(kernels.StartedTable),
	} {
		if own := reflect.TypeOf(structure).Elem(); own.Size() != sizeOfStructure(i) {
			t.Errorf("%v has %d bytes in Go, and %d in C++", own, own.Size(), sizeOfStructure(i))
		}
	}
}

// Two launches that poll one lane take turns at its lock. If each took the other's turn for progress, neither would end.
func TestARoundPausesAtALaneThatAnotherLaunchHolds(t *testing.T) {
	type memory struct {
		status       kernels.Status
		wake         kernels.Wake
		report       kernels.Report
		state        [5]uint64 // a kernels.MessageState
		tally, ended uint64
	}
	page, err := unix.Mmap(-1, 0, int(unsafe.Sizeof(memory{})), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	m := (*memory)(unsafe.Pointer(&page[0]))
	at := func(field any) cuda.Ptr { return cuda.Ptr(reflect.ValueOf(field).Pointer()) }
	const id, idShift, locked = 1, 24, 1 << 22
	m.state[4] = id<<idShift | locked
	call := &kernels.MessageCall{Tally: at(&m.tally), Ended: at(&m.ended), Round: kernels.Round{Wake: at(&m.wake), Linger: 1}, Count: 1, Waits: true}
	call.Messages[0] = kernels.Message{
		Connection: kernels.Connection{Headers: at(m)}, Status: at(&m.status), State: at(&m.state), Report: at(&m.report),
		ID: id, Lanes: 1, Own: true, Started: true,
	}
	all := map[string]cudatest.Kernel{}
	addPeerKernels(all)
	resume := all[kernels.PeerNames[kernels.RunMessages]](cuda.Grid{X: 1}, kernels.Bytes(call), func(cuda.Ptr, uint64) bool { return true })
	for start := time.Now(); resume() != cudatest.Ended; {
		if time.Since(start) > 10*time.Second {
			t.Fatal("the round never ends")
		}
	}
	if m.wake.Outcome.Load() != kernels.Paused || m.wake.Wants[kernels.Data].Load() == 0 {
		t.Error("the round has not paused for data")
	}
}
