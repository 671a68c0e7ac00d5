package shared

import (
	"sync/atomic"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/internal/clock"
)

var _ device.Executor = (*Comm)(nil)

// Comm is one rank's executor in one communicator.
type Comm struct {
	*device.Comm
	device.IdleClient
	control controlBlock
	usable  bool
	started atomic.Bool

	// Mu guards these. The lists are changed only with the device's lock too, so either lock is enough to read them.
	live       []*op // eager calls, until they are done
	captured   []*op // until their graphs, and their leaders' graphs, are gone
	free       []*op
	inlineUsed uint32     // a bit for each inline buffer
	noticed    clock.Time // when Waiting first saw that another rank had aborted
	freed      bool       // the control block must not be touched any more

	// The device's lock guards the rest.
	seq         uint64
	eagerOrder  order
	graphOrders map[*device.Graph]*order
	gate        device.Gate                       // for a leader's kernels; its second is for deliveries
	segments    [maxSlots / SegmentSlots]cuda.Ptr // zero until pinned
	inlineAddrs [device.MaxRanks]cuda.Ptr         // by rank, zero until pinned

	streamsKeepUp bool // with the hosts, at the last call that was mapped for its duration
}

// New takes ControlBytes of the control block, or nil if the ranks are not to use this executor. It makes no driver call and touches
// none of that memory.
func New(comm *device.Comm, memory []byte) *Comm {
	return &Comm{Comm: comm, control: layOut(memory, comm.Size), usable: memory != nil, graphOrders: map[*device.Graph]*order{}}
}

// Fit needs all ranks on one GPU. A message cannot wait to learn that, since ranks that take no part in it may never make a call. So
// it fits only where the ranks have no other GPU to choose.
func (c *Comm) Fit(p device.Placement, kind call.Kind) device.Fit {
	switch {
	case !c.usable:
		return device.Unfit
	case p.Ranks == 1 || call.PointToPoint(kind) && p.OnlyOneGPU:
		return device.Fits
	case call.PointToPoint(kind) || p.GPUs > 1:
		return device.Unfit
	case p.Known == p.Ranks || p.OnlyOneGPU:
		return device.Fits
	default:
		return device.MayFit
	}
}

// Start has nothing to wait for: each call sets up what it needs.
func (c *Comm) Start() (ready bool, err error) {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if c.NearRanks != 1<<c.Rank {
		c.Device().Contended.Store(true)
	}
	c.Attach(c)
	c.started.Store(true)
	return true, nil
}

func (c *Comm) Describe() (string, []zap.Field) {
	return "stream flags and one kernel for all ranks", nil
}

func (c *Comm) engine() *engine { return c.Device().Engine.(*engine) }

// pinCell lets the GPU reach a cell, and so makes flags valid for it.
func (c *Comm) pinCell(d *engine, n slotID) (err error) {
	if index := n.index() / SegmentSlots; c.segments[index] == 0 {
		c.segments[index], err = d.Pin(c.control.segment(index))
	}
	return err
}

// flags is the address of a cell on the GPU.
func (c *Comm) flags(n slotID) cuda.Ptr {
	return c.segments[n.index()/SegmentSlots] + cuda.Ptr(cellOffset(n))
}

// reach is Reach for a block that may also be inlined.
func (c *Comm) reach(rank int, b device.Block, graph *device.Graph) (addr cuda.Ptr, err error) {
	if b.Export != inlined {
		return c.Reach(rank, b, graph)
	}
	if c.inlineAddrs[rank] == 0 {
		c.inlineAddrs[rank], err = c.Device().Pin(c.control.inlineBuffers(rank))
	}
	return c.inlineAddrs[rank] + b.Addr, err
}
