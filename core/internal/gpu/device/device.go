package device

import (
	"slices"
	"sync"
	"sync/atomic"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
)

// Device is what a process's communicators on one GPU share. It lives while any of them does. Unless a method says otherwise,
// it must be called inside a Session.
type Device struct {
	cuda.Context
	Driver  cuda.Driver
	Ordinal int
	UUID    [16]byte

	Multiprocessors int

	Side   cuda.Stream // goccl's own, for steps that are enqueued after their call has returned
	Engine Engine

	// Contended is set once several ranks of a communicator are threads on this GPU.
	Contended atomic.Bool

	users      int // the Process's mu guards this
	others     atomic.Pointer[[]*Device]
	hasPending atomic.Bool // written under mu
	reclaimer  reclaimer
	states     sync.Map // see StateOf

	// mu is held by a Session, across driver calls, but never while sleeping. It guards the rest.
	mu        sync.Mutex
	closed    bool
	module    cuda.Module
	functions []cuda.Function
	comms     []*Comm
	marks     []mark

	// BackgroundCalls counts the started calls that need kernels which no stream has been given yet.
	BackgroundCalls int

	// Pins is pinned memory that lasts as long as the device.
	Pins Pins

	peerModule    cuda.Module // loaded when a communicator first needs it
	peerFunctions []cuda.Function
	shortStream   cuda.Stream

	// Scratch space, so that a call allocates nothing.
	Batch   Batch
	flagOps []cuda.FlagOp
	guard   kernels.Guard
}

func (p *Process) open(driver cuda.Driver, ordinal int) (*Device, error) {
	context, err := driver.Open(ordinal)
	if err != nil {
		return nil, err
	}
	properties := context.Properties()
	d := &Device{Context: context, Driver: driver, Ordinal: ordinal, UUID: properties.UUID, Multiprocessors: properties.Multiprocessors,
		reclaimer: reclaimer{requests: make(chan chan struct{}), stopped: make(chan struct{})}}
	d.Engine, d.Batch.device = p.NewEngine(d), d
	if err = d.Enter(false); err == nil {
		if d.module, d.functions, err = d.Load(kernels.Image, kernels.Names); err == nil {
			d.Side, err = d.NewStream()
		}
		if err == nil && (p.NeedsPeerKernels.Load() || driver.Count() > 1) {
			err = d.LoadPeerKernels()
		}
		d.Leave()
	}
	if err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

// close ignores errors: they mean that the context is lost, and with it what was to be freed.
func (d *Device) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	if err := d.Enter(true); err != nil {
		return
	}
	defer d.Leave()
	defer d.Close()
	d.Engine.FreeBuffers()
	d.Pins.Free(d.Context)
	for _, stream := range []cuda.Stream{d.Side, d.shortStream} {
		if stream != 0 {
			_ = d.DestroyStream(stream)
		}
	}
	for _, module := range []cuda.Module{d.module, d.peerModule} {
		if module != 0 {
			_ = d.Unload(module)
		}
	}
}

// FailAll fails every communicator on the GPU, after a panic in a goroutine that serves them all. It is called outside a Session.
func (d *Device) FailAll(err error) {
	d.mu.Lock()
	comms := slices.Clone(d.comms)
	d.mu.Unlock()
	for _, c := range comms {
		c.Fail(err)
	}
}

// LaunchOne runs one of the kernels of kernels.Names on a single thread.
func (d *Device) LaunchOne(s cuda.Stream, kernel kernels.Kernel, argument []byte) error {
	return d.LaunchGrid(s, kernel, cuda.Grid{X: 1, Y: 1, Threads: 1}, argument)
}

// LaunchGrid runs one of them on many.
func (d *Device) LaunchGrid(s cuda.Stream, kernel kernels.Kernel, grid cuda.Grid, argument []byte) error {
	return d.Launch(s, d.functions[kernel], grid, argument)
}

// LoadPeerKernels loads those of kernels/peer.cu, if need be. Ranks that all share a GPU never need them. Loading waits for the
// process's GPU work.
func (d *Device) LoadPeerKernels() (err error) {
	if d.peerModule == 0 {
		d.peerModule, d.peerFunctions, err = d.Load(kernels.PeerImage, kernels.PeerNames)
	}
	return err
}

// PeerKernel must follow LoadPeerKernels. It needs no Session.
func (d *Device) PeerKernel(kernel kernels.PeerKernel) cuda.Function { return d.peerFunctions[kernel] }

// ShortStream is goccl's own, for work that never waits for another rank.
func (d *Device) ShortStream() (_ cuda.Stream, err error) {
	if d.shortStream == 0 {
		d.shortStream, err = d.NewStream()
	}
	return d.shortStream, err
}

// StateOf returns the device's one value of a type, for a package whose state spans communicators. It starts as the zero value, and
// must hold nothing that needs freeing. It needs no Session.
func StateOf[T any](d *Device) *T {
	state, found := d.states.Load((*T)(nil))
	if !found {
		state, _ = d.states.LoadOrStore((*T)(nil), new(T))
	}
	return state.(*T)
}

// AddWait collects a stream's wait until a flag reaches a value. Flush enqueues it.
func (d *Device) AddWait(flag cuda.Ptr, value uint32) {
	d.flagOps = append(d.flagOps, cuda.FlagOp{Addr: flag, Value: value, Wait: true})
}

// AddWrite collects a stream's write to a flag. Flush enqueues it.
func (d *Device) AddWrite(flag cuda.Ptr, value uint32) {
	d.flagOps = append(d.flagOps, cuda.FlagOp{Addr: flag, Value: value})
}

// Flush enqueues the collected waits and writes, in one driver call.
func (d *Device) Flush(s cuda.Stream) error {
	ops := d.flagOps
	d.flagOps = d.flagOps[:0]
	return d.Flags(s, ops)
}
