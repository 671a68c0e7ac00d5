package main

import (
	"reflect"
	"testing"
	"unsafe"

	"goccl/core"
)

// alone returns calls of both fronts that copy in to out, by an all-reduce with one rank.
func alone(t testing.TB, in, out *int64) (*cCall, *cNcclCall) {
	call := &cCall{kind: 1}
	call.structSize = cSize(unsafe.Sizeof(*call))
	id := new(cUniqueID)
	if goGetUniqueId(id) != 0 || goCommInit(&call.comm, id, 0, 1, nil) != 0 {
		t.Fatal("no communicator")
	}
	t.Cleanup(func() { goCommDestroy(call.comm) })
	call.send = cBuffer{data: unsafe.Pointer(in), count: 1, _type: 4}
	call.recv = cBuffer{data: unsafe.Pointer(out), count: 1, _type: 4}
	return call, &cNcclCall{comm: call.comm, kind: 1, _type: 4, send: call.send.data, recv: call.recv.data, count: 1}
}

func TestASteadyCallAllocatesNothing(t *testing.T) {
	in, out := new(int64), new(int64)
	call, ncclCall := alone(t, in, out)
	noGroup := new(cNcclGroup)
	for name, run := range map[string]func() bool{
		"goccl": func() bool { return goRun(call, 1) == 0 },
		"nccl":  func() bool { return goNcclCall(noGroup, ncclCall) == 0 },
	} {
		allocations := testing.AllocsPerRun(100, func() {
			if *in++; !run() || *out != *in {
				t.Fatalf("%s: the call failed", name)
			}
		})
		if allocations != 0 {
			t.Errorf("%s: %v allocations", name, allocations)
		}
	}
}

func TestAnOpenHostWindowKeepsNCCLsSignalsOnTheHost(t *testing.T) {
	memory, noGroup := new(int64), new(cNcclGroup)
	_, call := alone(t, memory, memory)
	c, _ := comms.get(uint64(call.comm))
	call.driverIsLoaded = 1
	c.nccl.lastCUDA.Store(true)
	expect := func(when string, want ...bool) { // with no stream, and with one
		t.Helper()
		for i, stream := range []unsafe.Pointer{nil, unsafe.Pointer(memory)} {
			out := core.Call{Kind: core.WaitSignal}
			call.stream = stream
			if err := c.nccl.translateOneSided(&out, call, core.Uint8); err != nil ||
				reflect.DeepEqual(out.Send, core.CUDAMemory(nil, 0, core.Uint8)) != want[i] {
				t.Errorf("%s, with stream %p: on the GPU must be %v; %v", when, stream, want[i], err)
			}
		}
	}
	expect("after a CUDA collective", true, true)
	if goNcclWindowRegister(noGroup, call.comm, unsafe.Pointer(memory), 8, &call.window) != 0 {
		t.Fatal("no window")
	}
	expect("with a host window", false, false)
	c.nccl.hasCUDAWindow.Store(true)
	expect("with both kinds", false, true)
	goWindowDeregister(call.comm, call.window)
	expect("with a CUDA window", true, true)
}

func TestAPanicBecomesAnError(t *testing.T) {
	if goNcclCall(nil, nil) == 0 {
		t.Error("an export that panicked succeeded")
	}
	if err := <-spawn(func() error { panic("bug") }); resultOf(err) != results[core.ErrInternal] {
		t.Errorf("got %v", err)
	}
}

// BenchmarkOneRank is the cost of a call, less the crossing from C and the other ranks.
func BenchmarkOneRank(b *testing.B) {
	call, ncclCall := alone(b, new(int64), new(int64))
	b.Run("goccl", func(b *testing.B) {
		for b.Loop() {
			goRun(call, 1)
		}
	})
	b.Run("nccl", func(b *testing.B) {
		for noGroup := new(cNcclGroup); b.Loop(); {
			goNcclCall(noGroup, ncclCall)
		}
	})
}
