package sched

import (
	"time"
	"unsafe"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/align"
)

// launchRecord is a call that has been launched.
type launchRecord struct {
	call.Record
	timeout time.Duration
}

// request is a posted call. Its memory has been checked.
type request struct {
	*call.Call
	Seq      uint64
	In, Out  device.Block
	Hold     kernels.Hold
	Captured bool
	First    bool     // it is the first launch in its graph
	Stamps   cuda.Ptr // zero, or pinned memory with a kernels.ChannelStamp for each of Channels
}

// Launch enqueues a call's kernel, after those of all earlier calls and replays: they share the queues. It may leave
// the driver call itself to Finish, and then says so.
func (c *endpoint) Launch(r *request) (unfinished bool, err error) {
	c.mapRequested()
	a, grid, stream := &c.argument, 1, cuda.Stream(r.Stream)
	a.Seq, a.Eager, a.Stamps, a.Hold = r.Seq, !r.Captured, r.Stamps, r.Hold
	if r.Kind == call.Barrier {
		a.OneShot, c.chosen = false, nil
		a.Tiles, a.Share, a.Blocks, a.Offers = 0, kernels.Share{Handshake: true}, [len(a.Blocks)]kernels.Block{}, [MaxRanks]kernels.Offer{}
	} else {
		set := c.allowed(r.Kind)
		p, inPlace := c.choose(r.Call, set)
		grid = c.fillArgument(r.Call, p, set)
		if inPlace {
			grid = max(grid, c.divide(r.Call))
			c.offer(r.Call, r.In, r.Out)
		}
		c.chosen = p
		c.logChoice(r.Call, p, grid)
	}
	c.grid = cuda.Grid{X: grid, Y: 1, Threads: kernels.PeerThreads}
	if err := c.follow(r); err != nil {
		return false, err
	}
	c.record(r)
	if !r.Captured && len(c.captured) == 0 {
		return true, nil
	}
	if err := c.noteLaunch(c.GPU.Launch(stream, c.kernel, c.grid, kernels.Bytes(a))); err != nil {
		return false, err
	}
	return false, c.GPU.Record(stream, c.tail, r.Captured)
}

// choice is how a kernel runs, unless all ranks offer their buffers.
type choice struct {
	Algorithm string
	Protocol  kernels.Protocol
	Channels  int
}

// Choice is that of the last Launch.
func (c *endpoint) Choice() choice {
	if c.chosen == nil {
		return choice{"greetings", kernels.Simple, c.grid.X}
	}
	return choice{c.chosen.Shape.String(), c.protocol(), c.grid.X}
}

// Channels is the most in a kernel.
func (c *endpoint) Channels() int { return c.route.most }

// protocol is that of the last launch's first step.
func (c *endpoint) protocol() kernels.Protocol {
	return kernels.Protocol(c.argument.Cuts[c.chosen.versions[0][0].Like] % 16)
}

// logChoice logs every launch at TRACE, and at INFO the first of each schedule and protocol.
func (c *endpoint) logChoice(made *call.Call, p *program, grid int) {
	protocol := c.protocol()
	if bit := uint16(1) << protocol; p.logged&bit == 0 {
		p.logged |= bit
		c.tuning.Info("new schedule", zap.Stringer("collective", made.Kind), zap.Stringer("algorithm", p.Shape), zap.Stringer("protocol", protocol))
	}
	if entry := c.tuning.Check(zap.DebugLevel, "launch"); entry != nil {
		entry.Write(zap.Stringer("call", made.Signature), zap.Stringer("algorithm", p.Shape), zap.Int("channels", grid),
			zap.Stringer("protocol", protocol), zap.Bool("offered", c.argument.Share.Offers), zap.Bool("fused", c.argument.OneShot))
	}
}

// Finish launches the kernel that Launch has prepared. That is most of a small call's time on the host, so it needs no context, and
// other threads may use the device meanwhile.
func (c *endpoint) Finish() error {
	return c.noteLaunch(c.GPU.LaunchAlone(c.last, c.kernel, c.grid, kernels.Bytes(&c.argument)))
}

// noteLaunch takes the driver's answer to a launch, and forgets the call if that failed.
func (c *endpoint) noteLaunch(err error) error {
	if err == nil {
		c.launched.Store(c.argument.Seq)
	} else if c.argument.Eager {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.issued--
		c.oldest = min(c.oldest, c.issued)
	}
	return err
}

// follow orders a call after the earlier ones. It waits for eager ones by their count, which costs nothing while they keep to one
// stream. Replays come at times that no host knows, so while there are graphs an event follows every launch.
func (c *endpoint) follow(r *request) error {
	stream := cuda.Stream(r.Stream)
	if r.First || !r.Captured && len(c.captured) > 0 {
		if err := c.GPU.Await(stream, c.tail, r.Captured); err != nil {
			return err
		}
	}
	if c.issued > 0 && (r.First || !r.Captured && !stream.Same(c.last)) {
		return c.Join(c.launches[(c.issued-1)%inFlight].Seq, stream)
	}
	return nil
}

func (c *endpoint) record(r *request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f := launchRecord{call.Record{Signature: r.Signature, Rank: c.Rank, Seq: r.Seq}, r.Timeout}
	if r.Captured {
		c.captured[uint32(r.Seq)] = f
	} else {
		c.launches[c.issued%inFlight], c.last = f, cuda.Stream(r.Stream)
		c.issued++
	}
}

// FinishedAt is where the GPU finds the number of the last eager call that ended well.
func (c *endpoint) FinishedAt() cuda.Ptr {
	return c.pinned + cuda.Ptr(unsafe.Offsetof(c.status.Finished))
}

// Join has later work on a stream follow an eager call, whether or not that ends well.
func (c *endpoint) Join(seq uint64, stream cuda.Stream) error {
	if c.status.Ended.Load() >= seq {
		return nil
	}
	return c.GPU.AwaitCount(stream, c.pinned+cuda.Ptr(unsafe.Offsetof(c.status.Ended)), seq)
}

// fillArgument fills the argument for a call that goes through the queues, and returns the channels that have work.
func (c *endpoint) fillArgument(made *call.Call, p *program, set protocols) (grid int) {
	a, size := &c.argument, made.Type.Size()
	if c.loaded != p {
		c.loaded, a.Programs = p, uint8(len(p.versions))
		for i, steps := range p.versions {
			a.Starts[i+1] = a.Starts[i] + uint8(copy(a.Steps[a.Starts[i]:], steps))
		}
	}
	a.SetReduction(made.Type, made.Op)
	a.Widening, a.Share, a.Tiles = p.widening(made.Type), kernels.Share{}, 0
	a.Scale, a.ScaleIsAddress = made.Scale, made.ScaleAddr != nil
	if a.ScaleIsAddress {
		a.Scale = uint64(uintptr(made.ScaleAddr))
	}
	clear(a.Blocks[:])
	var known cut
	knownFor := ^uint64(0)
	put := func(index int, addr uintptr, bytes uint64) {
		if bytes != knownFor {
			known, knownFor = c.cutFor(p, made.Type, bytes, set), bytes
			a.Tiles = max(a.Tiles, uint32(align.Units(bytes, known.tile)))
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
	a.OneShot = p.oneShot && kernels.Protocol(a.Cuts[0]%16) == kernels.LL
	return int(min(max(a.Tiles, 1), uint32(c.route.most)))
}
