package rma

import (
	"cmp"
	"context"
	"slices"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/align"
	"goccl/internal/fdpass"
)

// Window is CUDA memory of every rank's.
type Window struct {
	comm  *Comm
	id    uint32
	slot  int
	addr  cuda.Ptr
	bytes uint64

	targets []target // by member of the team
	flat    cuda.Ptr // the first member's memory, if the window is symmetric
	stride  uint64

	// The device's lock guards these.
	undo    undo
	ownLane device.Mapping // of this rank's own memory, among the team's

	// The Comm's mu guards these.
	closed bool
	chunks uint64 // how many had reached the host, with the last one for this window
}

// target is a member's part of a window.
type target struct {
	addr cuda.Ptr // zero if it is not mapped here
	slot int
}

// How memory can be shared.
const (
	private = iota
	asHandle
	asVirtual
)

// offer is what a rank tells the others of its memory.
type offer struct {
	Page    fdpass.Handle
	GPU     [16]byte
	Slot    uint32
	Addr    cuda.Ptr
	Bytes   uint64
	Sharing uint8
	Export  cuda.VirtualExport // of the allocation, however it is shared
}

// lead is the bytes of the allocation that come before the window.
func (o *offer) lead() uint64 { return uint64(o.Addr - o.Export.Base) }

// Register makes a window. Every rank calls it, with one id. After an error that names a rank, all have that error.
func (c *Comm) Register(ctx context.Context, id uint32, addr cuda.Ptr, bytes int) (*Window, error) {
	c.setup.Lock()
	defer c.setup.Unlock()
	problem := c.setUp(ctx, func(driver cuda.Driver) (int, error) {
		if bytes == 0 {
			return 0, fault.New(fault.InvalidArgument, "an empty window does not tell which GPU is meant; make another CUDA call first")
		}
		if memory, err := driver.Inspect(addr); err != nil || memory.Resident {
			return memory.Device, err
		}
		return driver.DeviceOf(0)
	})
	w := &Window{comm: c, id: id, addr: addr, bytes: uint64(bytes)}
	if err := c.share(ctx, w, problem, false); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

// share takes every rank through the same all-gathers, whatever goes wrong on one.
func (c *Comm) share(ctx context.Context, w *Window, problem error, needsNetwork bool) error {
	var own offer
	if problem == nil {
		problem = c.GPU.Do(false, func(g cuda.Context) error { return w.describe(g, &own) })
		defer c.withdraw(&own)
	}
	offers, err := allGather(ctx, c, own, problem)
	if err != nil {
		return err
	}
	team := offers[c.Team.First:][:c.Team.Size]
	problem = c.testPaths(ctx, team)
	if problem == nil {
		problem = c.GPU.Do(false, func(g cuda.Context) error { return w.mapTeam(g, team) })
	}
	if problem == nil {
		problem = w.publish(ctx)
	}
	for member, t := range w.targets {
		needsNetwork = needsNetwork || t.addr == 0 && team[member].Bytes > 0
	}
	needs, err := allGather(ctx, c, needsNetwork || c.Team.Size < c.Size, problem)
	if err == nil && slices.Contains(needs, true) {
		err = c.connect(ctx)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ready = c.ready || err == nil
	return err
}

// testPaths marks as private the memory of each member whose GPU this rank's may not reach, or reaches wrongly.
func (c *Comm) testPaths(ctx context.Context, team []offer) (err error) {
	stopped := poll.Until(ctx, time.Millisecond, func() bool {
		all := true
		err = c.GPU.Do(false, func(g cuda.Context) error {
			for member := range team {
				o, rank := &team[member], c.Team.First+member
				if o.GPU == g.Properties().UUID || !c.Departed(rank).Learned.IsZero() { // The next all-gather reports that.
					continue
				}
				has, chosen, err := c.HasPeerAccess(rank)
				if err != nil {
					return err
				}
				all = all && chosen
				if chosen && !has {
					o.Sharing = private
				}
			}
			return nil
		})
		return all || err != nil
	})
	return cmp.Or(err, stopped)
}

// describe opens the window's gate, and offers what it can.
func (w *Window) describe(g cuda.Context, o *offer) (err error) {
	c := w.comm
	if err := w.open(); err != nil {
		return err
	}
	o.GPU, o.Slot, o.Addr, o.Bytes = g.Properties().UUID, uint32(w.slot), w.addr, w.bytes
	var memory cuda.Memory
	if w.bytes > 0 {
		if memory, err = c.GPU.Device().Inspect("the window", w.addr, int(w.bytes), false); err != nil {
			return err
		}
	}
	if c.Team.Size == 1 {
		return nil
	}
	if o.Page, err = fdpass.Export(c.own.file); err != nil {
		return fault.Wrap(fault.System, err, "cannot share memory")
	}
	if !memory.Resident {
		return nil
	}
	if o.Export, err = g.ExportVirtual(w.addr); err == nil {
		o.Sharing = asVirtual
		if o.lead()+w.bytes > o.Export.Size { // It lies in several pieces.
			g.Unexport(&o.Export)
			o.Sharing = private
		} else {
			c.exported = &o.Export
		}
		return nil
	}
	o.Export.Base = memory.Base
	if memory.Exportable {
		if o.Export.Handle, err = g.Export(memory.Base); err == nil {
			o.Sharing = asHandle
		}
	}
	return nil
}

// withdraw takes back what describe has exported, once every rank has had the chance to map it.
func (c *Comm) withdraw(o *offer) {
	if o.Page != (fdpass.Handle{}) {
		fdpass.Revoke(o.Page)
	}
	if o.Sharing == asVirtual { // It fails only if the communicator has been destroyed meanwhile, and Collect then does it.
		_ = c.GPU.Do(false, func(g cuda.Context) error {
			c.unexport(g)
			return nil
		})
	}
}

func (c *Comm) unexport(g cuda.Context) {
	if c.exported != nil {
		g.Unexport(c.exported)
		c.exported = nil
	}
}

// open takes a slot for the window, and opens that slot's gate to puts.
func (w *Window) open() error {
	c := w.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	slot := slices.Index(c.slots, false)
	switch {
	case c.stopped:
		return c.whyStopped()
	case slot >= 0:
	case len(c.slots) == maxWindows:
		return fault.New(fault.InvalidUsage, "a communicator can have %d CUDA windows at a time", maxWindows-1)
	default:
		slot, c.slots = len(c.slots), append(c.slots, false)
	}
	w.slot, c.slots[slot], c.windows[w.id] = slot, true, w
	c.own.gates[slot].Store(uint64(w.id))
	return nil
}

// mapTeam maps what it can. Puts to the rest go through the hosts.
func (w *Window) mapTeam(g cuda.Context, team []offer) (err error) {
	c := w.comm
	var lead, rest uint64 // the most memory before a window's start, and from there on
	for member := range team {
		if err := c.attach(g, member, team[member].Page); err != nil {
			return err
		}
		if o := &team[member]; o.Sharing == asVirtual {
			lead, rest = max(lead, o.lead()), max(rest, o.Export.Size-o.lead())
		}
	}
	var lane cuda.Ptr
	if rest > 0 {
		if lane, w.stride, err = c.place(g, align.Up(lead+rest, cuda.Granule), &w.undo); err != nil {
			return err
		}
		w.flat = lane + cuda.Ptr(lead)
	}
	for member := range team {
		o, addr := &team[member], cuda.Ptr(0)
		if o.Sharing == asVirtual {
			at := lane + cuda.Ptr(uint64(member)*w.stride+(lead-o.lead())/cuda.Granule*cuda.Granule)
			if mapping, err := device.MapVirtual(g, at, &o.Export); err == nil {
				if c.Team.First+member == c.Rank {
					w.ownLane = mapping
					w.undo.add(w.unmapOwn)
				} else {
					w.undo.add(func(g cuda.Context) { _ = mapping.Close(g) })
				}
				addr = at + cuda.Ptr(o.lead())
			}
		}
		if o.Bytes > 0 && addr != w.flat+cuda.Ptr(uint64(member)*w.stride) {
			w.flat = 0
		}
		if rank := c.Team.First + member; rank == c.Rank || o.Sharing != asVirtual {
			addr = w.reach(g, rank, o)
		}
		w.targets = append(w.targets, target{addr, int(o.Slot)})
	}
	if c.Team.Size == 1 {
		w.flat, w.stride = w.addr, strideUnit
	}
	return nil
}

func (w *Window) unmapOwn(g cuda.Context) {
	_ = w.ownLane.Close(g) // It fails only if the context is lost.
}

// reach returns the address here of memory that is not virtual, or zero.
func (w *Window) reach(g cuda.Context, rank int, o *offer) cuda.Ptr {
	local, near := w.comm.GPU.Local(rank), o.GPU == g.Properties().UUID
	if rank == w.comm.Rank || local && near {
		return o.Addr
	}
	if o.Sharing != asHandle {
		return 0
	}
	mapping, err := device.Map(g, device.PeerMemory{Local: local, Base: o.Export.Base, GPU: o.GPU, Handle: o.Export.Handle})
	if err != nil {
		return 0
	}
	w.undo.add(func(g cuda.Context) { _ = mapping.Close(g) })
	return mapping.Addr + cuda.Ptr(o.lead())
}

// Close returns once what has arrived is in this rank's memory, and no kernel of goccl's can touch that. Its mappings of the
// other ranks' memory are closed in the background.
func (w *Window) Close() {
	c := w.comm
	c.mu.Lock()
	open := !c.closed && c.windows[w.id] == w && !w.closed
	if open {
		c.own.gates[w.slot].Store(0)
		w.closed = true
	}
	c.mu.Unlock()
	if open {
		w.awaitChunks()
		c.awaitKernels()
	} else if w.slot != 0 || !c.bound {
		return
	}
	_ = c.GPU.Do(false, func(g cuda.Context) error { // If it fails, Collect frees everything.
		if open {
			w.unpublish(g)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.garbage, w.undo = append(c.garbage, w.undo...), nil
		if open {
			delete(c.windows, w.id)
			c.slots[w.slot] = false
		}
		return nil
	})
}

// Pointer is where a member of the team has the window's memory.
func (w *Window) Pointer(member int) (cuda.Ptr, error) {
	if member < 0 || member >= w.comm.Team.Size {
		return 0, fault.New(fault.InvalidArgument, "%d is not a rank of the team, which has %d", member, w.comm.Team.Size)
	}
	if w.flat == 0 {
		return 0, errAsymmetric
	}
	return w.flat + cuda.Ptr(uint64(member)*w.stride), nil
}

var errAsymmetric = fault.New(fault.InvalidUsage, "the window is not symmetric. On every rank of the host it must be memory from "+
	"ncclMemAlloc or gocclMemAlloc, at one offset, and the GPUs must have peer access")

// Argument is a gocclDeviceWindow.
func (w *Window) Argument() []byte {
	return kernels.Bytes(&kernels.DeviceWindow{Data: w.addr, Bytes: w.bytes, Team: w.flat, Stride: w.stride, ID: uint64(w.id)})
}
