package main

import (
	"reflect"
	"sync"
	"testing"
	"unsafe"

	"goccl/core"
)

// singleRankCalls returns calls of both fronts that copy in to out, by an all-reduce with one rank.
func singleRankCalls(t testing.TB, in, out *int64) (*cCall, *cNcclCall) {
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
	call, ncclCall := singleRankCalls(t, in, out)
	noGroup, open, list := new(cNcclGroup), &cNcclGroup{depth: 1}, *call
	list.kind, list.recv = cKind(core.AllGather), cBuffer{blocks: &call.recv, count: 1}
	for name, run := range map[string]func() bool{
		"goccl": func() bool { return goRun(call, 1) == 0 },
		"nccl":  func() bool { return goNcclCall(noGroup, ncclCall) == 0 },
		"list":  func() bool { return goRun(&list, 1) == 0 },
		"group": func() bool {
			open.handle = 0
			return goNcclCall(open, ncclCall) == 0 && goNcclGroupEnd(open.handle, 1) == 0
		},
	} {
		allocations := testing.AllocsPerRun(100, func() {
			*in++
			if !run() || *out != *in {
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
	_, call := singleRankCalls(t, memory, memory)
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

// BenchmarkSmallCalls has two ranks make blocking collectives and messages, less the crossing from C. `make profile` guides the compiler by it.
func BenchmarkSmallCalls(b *testing.B) {
	id := new(cUniqueID)
	if goGetUniqueId(id) != 0 {
		b.Fatal("no id")
	}
	var ranks sync.WaitGroup
	for rank := range cInt(2) {
		ranks.Go(func() {
			must := func(status cStatus) {
				if status != 0 {
					panic("a call failed") // the other rank would wait for ever
				}
			}
			const first, single = cKind(core.AllReduce), 7 // float32, to both interfaces
			in, out, open := unsafe.Pointer(new([512]float32)), unsafe.Pointer(new([512]float32)), new(cNcclGroup)
			own := &cCall{structSize: cSize(unsafe.Sizeof(cCall{})), kind: first, send: cBuffer{data: in, count: 2, _type: single}}
			must(goCommInit(&own.comm, id, rank, 2, nil))
			own.recv = own.send
			for i := range b.N {
				call := cNcclCall{comm: own.comm, _type: single, send: in, recv: out, count: 2 << (i % 2 * 6)}
				for call.kind = first; core.Kind(call.kind) < core.Barrier; call.kind++ {
					for range 8 {
						must(goNcclCall(open, &call))
					}
				}
				for range 8 {
					must(goRun(own, 1))
					call.root, open.depth = 1-rank, 1
					for call.kind = cKind(core.Send); core.Kind(call.kind) <= core.Recv; call.kind++ {
						must(goNcclCall(open, &call))
					}
					must(goNcclGroupEnd(open.handle, 1))
					*open = cNcclGroup{}
				}
			}
			must(goCommDestroy(own.comm))
		})
	}
	ranks.Wait()
}
