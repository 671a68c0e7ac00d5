package cudatest

import (
	"runtime"
	"slices"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
)

// Process is a cuda.Driver and its one cuda.Context. Its other methods play the application.
type Process struct {
	// Set these before the first use.
	OneQueue        bool // all streams share one queue, as under CUDA_DEVICE_MAX_CONNECTIONS=1
	UUID            byte
	Others          int // GPUs that it can see, but does not use
	BusID           string
	Multiprocessors int        // one if zero
	Memory          int        // the bytes that it says it has; nothing enforces them
	Reaches         cuda.Reach // every other GPU
	Siblings        []*Process // the other GPUs of the same real process, whose addresses it shares
	MapsNothing     bool       // of other processes', as without peer access
	LosesStores     bool       // to what it imports, as a wrong IOMMU setting does
	ReadsZeros      bool       // from it

	gpu        *GPU
	thread     int // that has entered
	killed     bool
	faulted    bool // a kernel has trapped, so no more work runs
	last       *node
	unfinished int
	regions    []*region // by address
	reserved   map[cuda.Ptr]uint64
	streams    map[cuda.Stream]*stream
	events     map[cuda.Event]*event
	graphs     map[cuda.Graph]*Graph
	functions  []Kernel
	modules    [][]cuda.Function
	peers      []byte
	objects    int
	waits      int
	launches   int
}

// NewProcess adds a process.
func (g *GPU) NewProcess() *Process {
	return &Process{gpu: g, streams: map[cuda.Stream]*stream{0: {}}, events: map[cuda.Event]*event{},
		graphs: map[cuda.Graph]*Graph{}, reserved: map[cuda.Ptr]uint64{}}
}

// Objects counts what has been got through cuda.Driver and cuda.Context, and not given back.
func (p *Process) Objects() int {
	defer p.gpu.lock()()
	return p.objects
}

// Waits counts the calls through cuda.Context that had to wait for the GPU.
func (p *Process) Waits() int {
	defer p.gpu.lock()()
	return p.waits
}

// Kill drops the process's work, now and later. Its memory stays for those that have mapped it.
func (p *Process) Kill() {
	defer p.gpu.lock()()
	p.killed = true
}

// Faulted reports whether a kernel has trapped. On a GPU, every synchronisation would then fail.
func (p *Process) Faulted() bool {
	defer p.gpu.lock()()
	return p.faulted
}

// Synchronize waits for all of the process's work.
func (p *Process) Synchronize() {
	defer p.gpu.lock()()
	p.drain()
}

func (p *Process) drain() {
	for p.unfinished > 0 && !p.gpu.stopped {
		p.gpu.changed.Wait()
	}
}

// call begins a method that needs the context, and counts the objects that it makes.
func (p *Process) call(objects int) (unlock func()) {
	unlock = p.gpu.lock()
	if p.thread != unix.Gettid() {
		_ = p.gpu.complain("a driver call without a current context")
	}
	p.objects += objects
	return unlock
}

// release begins a method that gives an object back after waiting for the GPU.
func (p *Process) release() (unlock func()) {
	unlock = p.call(-1)
	if p.unfinished > 0 {
		p.waits++
	}
	p.drain()
	return unlock
}

func (p *Process) Count() int { return 1 + p.Others }

func (p *Process) DeviceOf(cuda.Stream) (int, error) { return 0, nil }

func (p *Process) Open(int) (cuda.Context, error) {
	defer p.gpu.lock()()
	p.objects++
	return p, nil
}

func (p *Process) Close() {
	defer p.gpu.lock()()
	p.objects--
}

func (p *Process) Properties() cuda.Properties {
	properties := cuda.Properties{UUID: [16]byte{p.UUID}, Multiprocessors: max(p.Multiprocessors, 1), Memory: p.Memory, SM: 90}
	copy(properties.BusID[:], p.BusID)
	return properties
}

func (p *Process) Reach([16]byte) (cuda.Reach, error) { return p.Reaches, nil }

func (p *Process) EnablePeerAccess(uuid [16]byte) error {
	defer p.call(0)()
	p.peers = append(p.peers, uuid[0])
	return nil
}

func (p *Process) Enter(bool) error {
	runtime.LockOSThread()
	defer p.gpu.lock()()
	if p.thread != 0 {
		return p.gpu.complain("two goroutines are in one context")
	}
	p.thread = unix.Gettid()
	return nil
}

func (p *Process) Leave() {
	defer runtime.UnlockOSThread()
	defer p.call(0)()
	p.thread = 0
}

func (p *Process) Load(_ cuda.Image, names []string) (cuda.Module, []cuda.Function, error) {
	defer p.call(1)()
	var functions []cuda.Function
	for _, name := range names {
		functions = append(functions, cuda.Function(len(p.functions)))
		p.functions = append(p.functions, p.gpu.kernels[name])
	}
	p.modules = append(p.modules, functions)
	return cuda.Module(len(p.modules)), functions, nil
}

func (p *Process) Unload(m cuda.Module) error {
	defer p.release()()
	for _, f := range p.modules[m-1] {
		p.functions[f] = nil
	}
	return nil
}

func (p *Process) Launch(s cuda.Stream, f cuda.Function, grid cuda.Grid, argument []byte) error {
	p.call(0)()
	return p.LaunchAlone(s, f, grid, argument)
}

func (p *Process) LaunchAlone(s cuda.Stream, f cuda.Function, grid cuda.Grid, argument []byte) error {
	defer p.gpu.lock()()
	if grid.X < 1 || grid.Y < 1 || grid.Y > 65535 || len(argument) > 4096 {
		return p.gpu.complain("a launch of %v with %d bytes of arguments", grid, len(argument))
	}
	p.launches++
	argument = slices.Clone(argument)
	var resume func() Progress
	return p.enqueue(s, func() bool {
		if resume == nil {
			resume = p.functions[f](grid, argument, p.reachable)
		}
		if resume != nil {
			progress := resume()
			if progress == Waiting {
				return false
			}
			p.faulted = progress == Trapped
		}
		resume = nil // a graph may run it again
		return true
	})
}

// Launches counts the kernels that have been launched.
func (p *Process) Launches() int {
	defer p.gpu.lock()()
	return p.launches
}

// Run launches one of the GPU's kernels for the application.
func (p *Process) Run(s cuda.Stream, name string, blocks int, argument []byte) {
	p.gpu.mu.Lock()
	f := cuda.Function(len(p.functions))
	p.functions = append(p.functions, p.gpu.kernels[name])
	p.gpu.mu.Unlock()
	_ = p.LaunchAlone(s, f, cuda.Grid{X: blocks, Y: 1}, argument) // it complains for itself
}

func (p *Process) AwaitCount(s cuda.Stream, word cuda.Ptr, count uint64) error {
	defer p.call(0)()
	return p.enqueue(s, func() bool {
		return !p.reachable(word, 8) || atomic.LoadUint64((*uint64)(unsafe.Pointer(uintptr(word)))) >= count
	})
}

func (p *Process) Zero(s cuda.Stream, at cuda.Ptr, bytes int) error {
	defer p.call(0)()
	return p.enqueue(s, func() bool {
		if p.reachable(at, uint64(bytes)) {
			clear(unsafe.Slice((*byte)(unsafe.Pointer(uintptr(at))), bytes))
		}
		return true
	})
}

func (p *Process) Flags(s cuda.Stream, ops []cuda.FlagOp) error {
	defer p.call(0)()
	if len(ops) > cuda.MaxFlagOps {
		return p.gpu.complain("a batch of %d operations", len(ops))
	}
	for _, op := range ops {
		flag, pinned := unsafe.Pointer(uintptr(op.Addr)), p.find(op.Addr)
		err := p.enqueue(s, func() bool {
			switch {
			case pinned == nil || pinned.gone:
				_ = p.gpu.complain("a stream used a flag at %#x, which is not pinned", op.Addr)
			case op.Wait:
				return int64(atomic.LoadUint64((*uint64)(flag))-uint64(op.Value)) >= 0
			default:
				atomic.StoreUint32((*uint32)(flag), op.Value)
			}
			return true
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *Process) Copy(s cuda.Stream, to, from cuda.Ptr, bytes int) error {
	defer p.call(0)()
	view := func(addr cuda.Ptr) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(uintptr(addr))), bytes) }
	return p.enqueue(s, func() bool {
		if p.reachable(to, uint64(bytes)) && p.reachable(from, uint64(bytes)) {
			copy(view(to), view(from))
		} else {
			_ = p.gpu.complain("a copy of %d bytes from %#x to %#x", bytes, from, to)
		}
		return true
	})
}
