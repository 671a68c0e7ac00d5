package peer

import (
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
)

// flight is a call that has been launched.
type flight struct {
	call.Record
	timeout time.Duration
	event   cuda.Event // follows it, if it may be joined; it stays in the ring for the next call
}

// Request is a posted call. Its memory has been checked.
type Request struct {
	*call.Call
	Seq      uint64
	In, Out  Export
	Joinable bool // by another stream than its own
	Captured bool
	Leads    bool // it is the first launch in its graph
}

// Launch enqueues a call's kernel, after those of all earlier calls and replays: they share the queues.
func (c *Comm) Launch(r *Request) (err error) {
	c.grantWishes()
	a, grid, stream := &c.argument, 1, cuda.Stream(r.Stream)
	a.Seq, a.Eager = r.Seq, !r.Captured
	if r.Kind == call.Barrier {
		a.Tiles, a.Share, a.Blocks, a.Offers = 0, kernels.Share{Greets: true}, [len(a.Blocks)]kernels.Block{}, [MaxRanks]kernels.Offer{}
	} else {
		set := c.allowed(r.Kind)
		p, inPlace := c.choose(r.Call, set)
		if grid = c.lay(r.Call, p, set); inPlace {
			grid = max(grid, c.divide(r.Call))
			c.offer(r.Call, r.In, r.Out)
		}
		if entry := c.tuning.Check(zap.DebugLevel, "launch"); entry != nil {
			entry.Write(zap.Stringer("call", r.Signature), zap.Stringer("algorithm", p.Shape), zap.Int("channels", grid),
				zap.Stringer("protocol", kernels.Protocol(a.Cuts[p.versions[0][0].Like]%16)), zap.Bool("offered", a.Share.Offers))
		}
	}
	const perThread = 2 // this handle names another stream on each thread
	if r.Leads || !r.Captured && (stream != c.last || stream == perThread || c.captured != nil) {
		err = c.GPU.Await(stream, c.tail, r.Captured)
	}
	if err == nil {
		err = c.launch(stream, grid)
	}
	if err != nil {
		return err
	}
	f := c.enlist(r)
	if r.Joinable && !r.Captured {
		if f.event == 0 {
			if f.event, err = c.GPU.NewEvent(); err != nil {
				return err
			}
		}
		if err := c.GPU.Record(stream, f.event, false); err != nil {
			return err
		}
	}
	return c.GPU.Record(stream, c.tail, r.Captured)
}

func (c *Comm) launch(s cuda.Stream, grid int) error {
	return c.GPU.Launch(s, c.kernel, cuda.Grid{X: grid, Y: 1, Threads: kernels.PeerThreads}, kernels.Bytes(&c.argument))
}

// enlist returns an eager call's place in the ring.
func (c *Comm) enlist(r *Request) *flight {
	c.mu.Lock()
	defer c.mu.Unlock()
	record := call.Record{Signature: r.Signature, Rank: c.Rank, Seq: r.Seq}
	if c.launched, c.held = r.Seq, (flight{}); r.Captured {
		if c.captured == nil {
			c.captured = map[uint32]flight{}
		}
		c.captured[uint32(r.Seq)] = flight{Record: record, timeout: r.Timeout}
		return nil
	}
	f := &c.flights[c.issued%inFlight]
	f.Record, f.timeout, c.last = record, r.Timeout, cuda.Stream(r.Stream)
	c.issued++
	return f
}

// Join has later work on a stream follow an eager call that was Joinable.
func (c *Comm) Join(seq uint64, stream cuda.Stream) error {
	for i := range c.flights {
		if f := &c.flights[i]; f.Seq == seq { // If its place has been taken, it has ended.
			return c.GPU.Await(stream, f.event, false)
		}
	}
	return nil
}

// lay fills the argument for a call that goes through the queues, and returns the channels that have work.
func (c *Comm) lay(made *call.Call, p *program, set protocols) (grid int) {
	a, size := &c.argument, made.Type.Size()
	if c.loaded != p {
		c.loaded, a.Programs = p, uint8(len(p.versions))
		for i, steps := range p.versions {
			a.Starts[i+1] = a.Starts[i] + uint8(copy(a.Steps[a.Starts[i]:], steps))
		}
	}
	a.SetReduction(made.Type, made.Op)
	a.Widening, a.Share, a.Tiles = p.widening(made.Type), kernels.Share{}, 0
	if a.Scale, a.ScaleIsAddress = made.Scale, made.ScaleAddr != nil; a.ScaleIsAddress {
		a.Scale = uint64(uintptr(made.ScaleAddr))
	}
	clear(a.Blocks[:])
	var known cut
	knownFor := ^uint64(0)
	put := func(index int, addr uintptr, bytes uint64) {
		if bytes != knownFor {
			known, knownFor = c.cutFor(p, made.Type, bytes, set), bytes
			a.Tiles = max(a.Tiles, uint32(divideUp(bytes, known.tile)))
		}
		a.Blocks[index], a.Cuts[index] = kernels.Block{Addr: cuda.Ptr(addr), Bytes: bytes}, uint32(known.tile)+uint32(known.protocol)
	}
	for i, side := range [...]*call.Side{&made.In, &made.Out} {
		first, blocks := i*kernels.MaxPeers, 1
		if i == 0 && call.SplitsInput(made.Kind) || i == 1 && call.SplitsOutput(made.Kind) {
			blocks = c.size
		}
		for j := 0; p.pieces == 0 && j < blocks; j++ {
			b := side.Block(j, size)
			put(first+j, uintptr(b.Addr), uint64(b.Count*size))
		}
		// A rank needs the lengths of pieces even on a side for which it has no memory.
		whole := uint64(made.Count) * uint64(size)
		for j, offset := 0, uint64(0); j < p.pieces; j++ {
			addr, bytes := uintptr(0), min(pieceBytes(whole, p.pieces), whole-offset)
			if side.First.Count > 0 {
				addr = uintptr(side.First.Addr) + uintptr(offset)
			}
			put(first+j, addr, bytes)
			offset += bytes
		}
	}
	return int(min(max(a.Tiles, 1), uint32(c.route.most)))
}
