package rma

import (
	"context"
	"slices"
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/align"
)

// Requirements are equal on every rank.
type Requirements struct {
	Barriers, Exchanges, Slots  int64
	Contexts, Signals, Counters int64
	NCCLBytes                   int64
}

func (r *Requirements) check(teamSize int) error {
	const most, mostContexts, mostBytes = 1 << 20, 64, 16 << 30
	for _, n := range []int64{r.Barriers, r.Exchanges, r.Slots, r.Signals, r.Counters} {
		if n < 0 || n > most {
			return fault.New(fault.InvalidArgument, "a device communicator cannot have %d of anything; the most is %d", n, most)
		}
	}
	switch {
	case r.Contexts < 0 || r.Contexts > mostContexts:
		return fault.New(fault.InvalidArgument, "a device communicator can have up to %d contexts, not %d", mostContexts, r.Contexts)
	case r.Contexts == 0 && r.Signals+r.Counters > 0:
		return fault.New(fault.InvalidArgument, "signals and counters need a context")
	case r.Exchanges > 0 && r.Slots == 0:
		return fault.New(fault.InvalidArgument, "a low-latency all-to-all needs a slot")
	case r.NCCLBytes < 0 || r.NCCLBytes > mostBytes || r.Exchanges*int64(kernels.ExchangeBytes(teamSize, int(r.Slots))) > mostBytes:
		return fault.New(fault.InvalidArgument, "a device communicator cannot have more than %d GiB", mostBytes>>30)
	}
	return nil
}

// DeviceComm is what users' kernels communicate with.
type DeviceComm struct {
	Requirements
	resources *Window // which frees all of its memory
	argument  kernels.DeviceComm

	sendQueues        []*sendQueue
	signals, counters []atomic.Uint64 // the barriers' signals come after the user's
}

// NewDeviceComm is called by every rank. If the communicator has no GPU yet, it takes the one given.
func (c *Comm) NewDeviceComm(ctx context.Context, r Requirements, ordinal int) (_ *DeviceComm, err error) {
	c.setup.Lock()
	defer c.setup.Unlock()
	c.lastDevice++
	all, err := allGather(ctx, c, r, r.check(c.Team.Size))
	if err != nil {
		return nil, err
	}
	if rank := slices.IndexFunc(all, func(other Requirements) bool { return other != all[0] }); rank >= 0 {
		return nil, fault.New(fault.InvalidArgument, "ranks disagree on the device communicator\n  rank 0: %+v\n  rank %d: %+v", all[0], rank, all[rank])
	}
	d := &DeviceComm{Requirements: r, resources: &Window{comm: c, id: 1<<31 | c.lastDevice}}
	defer func() {
		if err != nil {
			d.Destroy()
		}
	}()
	problem := c.setUp(ctx, func(cuda.Driver) (int, error) { return ordinal, nil })
	if problem == nil {
		problem = c.GPU.Do(false, d.allocate)
	}
	if err := c.share(ctx, d.resources, problem, r.Contexts > 0); err != nil {
		return nil, err
	}
	if d.resources.flat == 0 {
		problem = fault.New(fault.InvalidUsage, "its GPU cannot map the memory of the host's other ranks. "+
			"With NCCL_P2P_DISABLE=1, each rank is a team of its own")
	}
	d.argument.Team, d.argument.Stride = d.resources.flat, d.resources.stride
	c.mu.Lock()
	if !c.closed {
		c.devices[d.resources.id], c.sendQueues = d, slices.Concat(c.sendQueues, d.sendQueues)
	}
	c.mu.Unlock()
	if _, err := allGather(ctx, c, false, problem); err != nil {
		return nil, err
	}
	c.wakeSender()
	if d.servesNCCLKernels() {
		fault.Go(c.GPU.Fail, d.limitNCCLWaits)
	}
	return d, nil
}

func (d *DeviceComm) allocate(g cuda.Context) (err error) {
	w := d.resources
	c, bytes := w.comm, 0
	next := func(size int64) uint64 {
		at := align.Up(bytes, 128)
		bytes = at + int(size)
		return uint64(at)
	}
	next(d.NCCLBytes)
	d.argument = kernels.DeviceComm{
		Rank: int32(c.Rank), Size: int32(c.Size), TeamRank: int32(c.Rank - c.Team.First), TeamSize: int32(c.Team.Size),
		Barriers: uint32(d.Barriers), Exchanges: uint32(d.Exchanges), Slots: uint32(d.Slots),
		Contexts: uint32(d.Contexts), Signals: uint32(d.Signals), Counters: uint32(d.Counters),
		BarriersAt:  next(d.Barriers * int64(kernels.BarrierBytes(c.Team.Size))),
		ExchangesAt: next(d.Exchanges * int64(kernels.ExchangeBytes(c.Team.Size, int(d.Slots)))),
		Status:      onGPU(c.own.Pinned, &c.own.status), Drain: c.table + drainAt,
	}
	tickets := next(8 * max(d.Contexts, 1))
	allocate := g.AllocVirtual
	if c.Team.Size == 1 {
		allocate = g.Alloc
	}
	if w.addr, err = allocate(bytes); err != nil {
		return err
	}
	w.bytes, d.argument.Tickets = uint64(bytes), w.addr+cuda.Ptr(tickets)
	c.account(bytes)
	w.undo.add(func(g cuda.Context) {
		_ = g.Free(w.addr)
		c.account(-bytes)
	})
	c.mark(c.side)
	if err := g.Zero(c.side, w.addr, bytes); err != nil || d.Contexts == 0 { // publishing the window waits for it
		return err
	}
	return d.pinQueues(g)
}

func (c *Comm) account(bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.bytes += bytes
}

func (d *DeviceComm) pinQueues(g cuda.Context) error {
	signals := int(d.Signals + 2*d.Barriers)
	countsAt, words := int(d.Contexts)*queueBytes, signals+int(d.Counters)
	memory, err := pin(g, device.NoFile, countsAt+8*(words+1))
	if err != nil {
		return err
	}
	d.resources.undo.add(memory.Free)
	counts := unsafe.Slice((*atomic.Uint64)(unsafe.Pointer(&memory.Memory[countsAt])), words)
	d.signals, d.counters = counts[:signals], counts[signals:]
	d.argument.Queues, d.argument.Counts = memory.Addr, memory.Addr+cuda.Ptr(countsAt)
	for i := range int(d.Contexts) {
		d.sendQueues = append(d.sendQueues, &sendQueue{queueAt(memory, i), d})
	}
	return nil
}

// Argument is a gocclDeviceComm.
func (d *DeviceComm) Argument() []byte { return kernels.Bytes(new(d.argument)) }

// Destroy sends what finished kernels have put. No kernel may still use it.
func (d *DeviceComm) Destroy() {
	c := d.resources.comm
	c.flush(d.sendQueues)
	c.sending.Lock()
	c.mu.Lock()
	delete(c.devices, d.resources.id)
	c.sendQueues = slices.DeleteFunc(slices.Clone(c.sendQueues), func(o *sendQueue) bool { return o.device == d })
	d.sendQueues = nil
	c.mu.Unlock()
	c.sending.Unlock()
	d.resources.Close()
}
