package shared

// Ranks that have a GPU each give their collectives to package peer. Their messages stay on the board, which matches tags in
// any order: the later of the two ranks launches the copy, over the other's memory.
//
// A collective's kernel waits for ranks that may not have called yet, so for the rule in doc.go it counts as a join.

import (
	"context"
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/trace"
)

// flight is a collective on this path.
type flight struct {
	comm     *Comm
	seq      uint64 // zero until it is posted
	number   uint64 // among all of the communicator's CUDA calls
	launched bool
	stream   cuda.Stream
	graph    *capture
}

func (d *device) loadPeerKernel() (_ cuda.Function, err error) {
	if d.peerModule == 0 {
		if d.peerModule, d.peerFunctions, err = d.Load(kernels.PeerPTX, []string{kernels.PeerName}); err != nil {
			return 0, err
		}
	}
	return d.peerFunctions[0], nil
}

// startPeers advances the start of this path, and returns the way once that is known.
func (c *Comm) startPeers() (uint32, error) {
	var s session
	defer s.leave()
	d := c.device.Load()
	if err := s.enter(d); err != nil {
		return undecided, err
	}
	var gpus [][16]byte
	near := c.local
	for rank := range c.params.Size {
		gpus = append(gpus, c.board.header().ranks[rank].gpu)
		if gpus[rank] != d.properties.UUID {
			near &^= 1 << rank
		}
	}
	if c.peers == nil {
		c.mu.Lock()
		if !c.aborted.Load() { // Abort stops only what it finds.
			c.peers = sched.New(sched.Params{
				Options: c.params.Peers, Rank: c.params.Rank, GPUs: gpus, Local: c.local, Table: c.board.peerTable(),
				TopologyFile: c.params.TopologyFile, GPU: d.Context, Kernel: d.loadPeerKernel, Log: c.params.Log,
				Map: func(rank int, e sched.Export) (cuda.Ptr, error) {
					return c.reach(d, rank, block{export: e.Index, allocation: e.Allocation}, nil)
				},
			})
		}
		c.mu.Unlock()
	}
	if c.aborted.Load() {
		return undecided, c.params.Err()
	}
	switch over, usable := c.peers.Start(); {
	case usable:
		c.near = near
		return byPeers, nil
	case over:
		return byRelay, nil
	default:
		return undecided, nil
	}
}

func (it *item) onPeers() bool {
	return it.comm.relay == nil && it.comm.peers != nil && !call.PointToPoint(it.Kind)
}

// fly takes a collective as far as it can go. If it launches it, it may have left the device.
func (c *Comm) fly(s *session, it *item) (err error) {
	d, f, captured := s.device, &it.flight, it.capture.ID != 0
	if c.aborted.Load() {
		return c.params.Err()
	}
	if f.seq == 0 {
		f.seq, err = c.peers.Post(&it.Call, captured)
		if f.seq == 0 || err != nil {
			return err
		}
		c.mu.Lock()
		c.journal.Add(&it.Call, c.params.Rank, c.params.Size).Seq, c.led = f.seq, f.seq
		c.journal.AddLead(call.Lead{Seq: f.seq, By: -time.Duration(trace.Now())})
		c.mu.Unlock()
	}
	if c.peers.Launched()+1 != f.seq {
		return nil
	}
	if here, elsewhere := d.joinsAhead(c, captured); !here && !elsewhere {
		c.peers.Clear(f.seq)
	}
	if d.owes(captured) && !c.peers.Assured(f.seq) {
		return nil
	}
	f.comm, f.stream, f.number = c, cuda.Stream(it.Stream), it.number
	r := sched.Request{Call: &it.Call, Seq: f.seq, Captured: captured, In: it.in.forPeers(), Out: it.out.forPeers(),
		Hold: c.holds.Argument(it.number, captured)}
	if captured {
		if f.graph, err = c.captureOf(d, it.capture); err != nil {
			return err
		}
		if err := c.begin(d, f.graph, f.stream); err != nil {
			return err
		}
		r.Leads, f.graph.hasFlights = !f.graph.hasFlights, true
	}
	var room pinned
	if it.span != nil && !captured {
		if room, err = c.stampRoom(d); err != nil {
			return err
		}
		r.Stamps = room.addr
	}
	unfinished, err := c.peers.Launch(&r)
	if err == nil && it.span != nil {
		c.witnessFlight(*f, it.span, c.peers.Choice(), room)
	}
	if unfinished {
		s.leave()
		err = c.peers.Finish()
	}
	f.launched = err == nil
	if err != nil {
		return err
	}
	return f.graph.end(d, f.stream)
}

func (b block) forPeers() sched.Export {
	return sched.Export{Index: b.export, Allocation: b.allocation, Unregistered: b.unregistered}
}

// flying reports whether some collective's kernel on this GPU may be waiting for another rank.
func (d *device) flying() bool {
	return slices.ContainsFunc(d.comms, func(c *Comm) bool { return c.peers != nil && c.peers.Busy() })
}

// flown is the number of collectives that this rank has launched on this path.
func (c *Comm) flown() uint64 {
	if c.peers == nil {
		return 0
	}
	return c.peers.Launched()
}

func (f flight) outcome() (over bool, err error) {
	if f.graph != nil {
		return true, f.comm.params.Err()
	}
	over, well := f.comm.peers.Outcome(f.seq)
	if over && !well {
		err = f.comm.params.Err()
	}
	return over, err
}

func (f flight) wait(ctx context.Context) error {
	for pause := newPause(ctx); ; {
		if over, err := f.outcome(); over {
			return err
		} else if err := pause.wait(); err != nil {
			return err
		}
	}
}

func (f flight) join(stream cuda.Stream) error {
	c, d := f.comm, f.comm.device.Load()
	if stream.Same(f.stream) {
		return nil
	} else if d.foreign(stream) || c.enter() != nil { // Close follows the end of every call, or Abort.
		return f.wait(context.Background())
	}
	defer c.leave()
	var s session
	defer s.leave()
	if err := s.enter(d); err != nil {
		return err
	}
	if f.graph != nil {
		if !f.graph.open(d, f.graph.last) { // Only replays run it.
			return nil
		} else if err := c.begin(d, f.graph, stream); err != nil {
			return err
		}
		return f.graph.end(d, stream)
	}
	info, err := d.Capturing(stream)
	if err != nil {
		return err
	}
	graph, err := c.captureOf(d, info) // which then needs the board
	if err != nil {
		return err
	}
	if over, well := c.peers.Outcome(f.seq); over && well {
		return nil
	}
	if err := c.begin(d, graph, stream); err != nil {
		return err
	}
	if err := c.peers.Join(f.seq, stream); err != nil {
		return err
	}
	// The kernel says that it has ended before it holds its own stream.
	if err := d.guard(stream, c.holds.Argument(f.number, graph != nil), c.peers.FinishedAt(), uint32(f.seq)); err != nil {
		return err
	}
	return graph.end(d, stream)
}

// waitingOnPeers needs c.mu.
func (c *Comm) waitingOnPeers(out []call.Waiting) []call.Waiting {
	if c.peers == nil {
		return out
	}
	out, err := c.peers.Waiting(out)
	if err != nil {
		fault.Go(c.params.Fail, func() { c.params.Fail(err) })
	}
	return out
}

// tendPeers is the janitor's.
func (c *Comm) tendPeers() {
	if c.peers == nil {
		return
	}
	c.mu.Lock()
	graphs, more := c.graphs > 0, !c.unused()
	c.mu.Unlock()
	if err := c.peers.Tend(graphs, more); err != nil {
		c.params.Fail(fault.Wrap(fault.CUDA, err, "the GPU has failed"))
	}
}
