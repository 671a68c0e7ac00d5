package sched

import (
	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
)

var _ device.Executor = (*Comm)(nil)

// Comm is one rank's executor in one communicator.
type Comm struct {
	*device.Comm
	device.IdleClient
	config Config
	table  []byte
	end    *endpoint // nil until Start sets it, with both the device's lock and Mu
}

// New takes ControlBytes of the control block, or nil if there is none. It makes no driver call and touches none of that memory.
func New(comm *device.Comm, table []byte, config Config) *Comm {
	return &Comm{Comm: comm, table: table, config: config}
}

// Fit needs a GPU for each rank. Kernels that wait for each other are slow on one GPU, since processes take turns on it.
func (c *Comm) Fit(p device.Placement) device.Fit {
	apart := p.GPUs == p.Known
	switch {
	case p.Ranks < 2 || p.Ranks > MaxRanks || !apart && !c.config.Forced:
		return device.Unfit
	case p.Known == p.Ranks:
		return device.Fits
	case c.config.Forced:
		return device.Demanded
	default:
		return device.MayFit
	}
}

// Takes leaves out sends and receives, which may be matched in any order. The queues between kernels have only one.
func (c *Comm) Takes(kind call.Kind) bool { return !call.PointToPoint(kind) }

// Start is refused if the GPUs cannot reach each other's memory, or the self-test fails.
func (c *Comm) Start() (device.Readiness, error) {
	d := c.Device()
	var s device.Session
	defer s.Leave()
	if err := s.Enter(d); err != nil {
		return device.Starting, err
	}
	if c.end == nil {
		c.attach(d)
	}
	if c.Aborted() {
		return device.Starting, c.Err()
	}
	over, usable := c.end.Start()
	switch {
	case usable:
		for rank, gpu := range c.end.GPUs {
			if gpu != d.UUID {
				c.NearRanks &^= 1 << rank
			}
		}
		return device.Ready, nil
	case over:
		return device.Refused, nil
	default:
		return device.Starting, nil
	}
}

// attach makes the endpoint, unless an abort has come first and so would never stop it.
func (c *Comm) attach(d *device.Device) {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if c.Aborted() {
		return
	}
	var gpus [][16]byte
	for rank := range c.Size {
		gpus = append(gpus, c.Header.Ranks[rank].GPU)
	}
	c.end = newEndpoint(endpointParams{
		Config: c.config, Rank: c.Rank, GPUs: gpus, Local: c.LocalRanks, Table: c.table, GPU: d.Context, Kernel: d.PeerKernel, Log: c.Log,
		Map: func(rank int, b device.Block) (cuda.Ptr, error) { return c.Reach(rank, b, nil) },
	})
	c.PeerKernels.Store(true)
	c.Attach(c)
}

// Starting lists the ranks for which Start still waits.
func (c *Comm) Starting() []int { return c.end.Starting() }

func (c *Comm) Describe() (string, []zap.Field) { return "kernels over peer memory", c.end.Describe() }

// Waiting also fails the communicator if it finds that ranks replay different graphs.
func (c *Comm) Waiting(out []call.Waiting) []call.Waiting {
	out, err := c.end.Waiting(out)
	if err != nil {
		fault.Go(c.Fail, func() { c.Fail(err) }) // Fail needs Mu, which is held.
	}
	return out
}

func (c *Comm) Abort() { c.end.Stop(c.Gone, device.ExitGrace, kernels.Longest) }
func (c *Comm) Close() { c.end.Close() }

func (c *Comm) Spinning() bool           { return c.end.Busy() }
func (c *Comm) SpinningLaunches() uint64 { return c.end.Launched() }
func (c *Comm) Stuck() bool              { return c.end.Stuck() }
func (c *Comm) InUse() bool              { return c.end.InUse() }
func (c *Comm) Allocated() int           { return c.end.Allocated() }

func (c *Comm) Poll() {
	c.Mu.Lock()
	graphs, more := c.GraphCount() > 0, !c.Unused()
	c.Mu.Unlock()
	if err := c.end.Poll(graphs, more); err != nil {
		c.Fail(fault.Wrap(fault.CUDA, err, "the GPU has failed"))
	}
}
