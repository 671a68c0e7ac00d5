package shared

import (
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
)

var pageSize = os.Getpagesize()

// process holds the GPUs in use. Tests make several, over a double of the driver.
type process struct {
	load  func() (cuda.Driver, error)
	sizes sizes

	mu      sync.Mutex
	devices map[int]*device
}

// sizes are the bytes of GPU memory through which a process moves what others cannot map. Replays come at times that no host
// knows, so graphs have memory of their own.
type sizes struct{ bounce, graphBounce, pool, graphPool int }

var usualSizes = sizes{bounce: 32 << 20, graphBounce: 8 << 20, pool: 36 << 20, graphPool: 12 << 20}

var thisProcess = &process{load: cuda.Load, sizes: usualSizes}

// device is what a process's communicators on one GPU share. It lives while any of them does.
type device struct {
	cuda.Context
	driver     cuda.Driver
	ordinal    int
	properties cuda.Properties
	sizes      sizes
	users      int                // the process's mu guards this
	sweeps     chan chan struct{} // asks the janitor for a sweep; it closes the inner channel when done
	stopped    chan struct{}      // the janitor closes this
	sweptCalls uint64             // the janitor's: calls made by its last sweep,
	vainSweeps int                // and sweeps in a row that found streams waiting, and no new call

	siblings   atomic.Pointer[[]*device] // the process's other GPUs
	hasPending atomic.Bool               // written under mu
	crowded    atomic.Bool               // several ranks of a communicator are threads on it
	settling   event                     // of a call that was handed over

	// mu is held by a session, across driver calls, but never while sleeping.
	mu        sync.Mutex
	closed    bool
	module    cuda.Module
	functions []cuda.Function
	side      cuda.Stream // for steps that are enqueued after their call has returned
	comms     []*Comm
	pending   []*op // in the order of their calls
	relaying  int   // relayed calls whose goroutines have copies to enqueue
	dozesOn   *Comm // whose bell the pending calls' pollers may be asleep on
	advancing bool  // a goroutine is advancing the pending calls
	joins     []ref // calls that a stream began to wait for before their launch
	marks     []mark
	pool      pool
	graphPool pool
	bounce    bounceBuffer

	peerModule    cuda.Module // loaded when a communicator first needs it
	peerFunctions []cuda.Function

	// Scratch space, so that a call allocates nothing.
	plan     plan
	batch    batch
	ops      []cuda.FlagOp
	gate     kernels.Gate
	signal   kernels.Signal
	guarding kernels.Guard
	stamps   kernels.Stamps
}

// acquire returns the GPU that locate names.
func (p *process) acquire(locate func(cuda.Driver) (int, error)) (*device, error) {
	driver, err := p.load()
	if err != nil {
		return nil, fault.New(fault.InvalidUsage, "%s", fault.From(err).Message)
	}
	ordinal, err := locate(driver)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	d := p.devices[ordinal]
	if d == nil {
		if d, err = open(driver, ordinal); err != nil {
			return nil, fault.Wrap(fault.CUDA, err, "cannot use GPU %d", ordinal)
		}
		if p.devices == nil {
			p.devices = map[int]*device{}
		}
		d.sizes, p.devices[ordinal] = p.sizes, d
		p.introduce()
		fault.Go(d.failAll, func() { d.janitor(p) })
	}
	d.users++
	return d, nil
}

// release reports whether it closed the device. Its lock keeps a successor from enqueuing a wait meanwhile.
func (p *process) release(d *device, users int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	d.users -= users
	if d.users > 0 {
		return false
	}
	delete(p.devices, d.ordinal)
	p.introduce()
	d.close()
	return true
}

func deviceOf(driver cuda.Driver, c *call.Call) (int, error) {
	for _, b := range slices.Concat([]call.Block{c.In.First, c.Out.First}, c.In.List, c.Out.List) {
		if b.Count == 0 {
			continue
		}
		if memory, err := driver.Inspect(address(b.Addr)); err != nil || memory.Resident {
			return memory.Device, err
		}
	}
	return driver.DeviceOf(cuda.Stream(c.Stream))
}

func open(driver cuda.Driver, ordinal int) (*device, error) {
	context, err := driver.Open(ordinal)
	if err != nil {
		return nil, err
	}
	d := &device{Context: context, driver: driver, ordinal: ordinal, properties: context.Properties(),
		sweeps: make(chan chan struct{}), stopped: make(chan struct{})}
	if err = d.Enter(false); err == nil {
		if d.module, d.functions, err = d.Load(kernels.PTX, kernels.Names); err == nil {
			d.side, err = d.NewStream()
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
func (d *device) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	if d.Enter(true) != nil {
		return
	}
	defer d.Leave()
	defer d.Close()
	d.freePools()
	if d.side != 0 {
		_ = d.DestroyStream(d.side)
	}
	for _, module := range []cuda.Module{d.module, d.peerModule} {
		if module != 0 {
			_ = d.Unload(module)
		}
	}
}

// failAll reports a panic in one of the device's goroutines.
func (d *device) failAll(err error) {
	d.mu.Lock()
	comms := slices.Clone(d.comms)
	d.mu.Unlock()
	for _, c := range comms {
		c.params.Fail(err)
	}
}
