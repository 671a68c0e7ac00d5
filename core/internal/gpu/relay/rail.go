package relay

// A large relayed collective goes by rail if every host's GPUs can read each other's memory. The GPUs of a host then share its
// data out among themselves, so that each byte leaves the host once, from the GPU at its place in the host, for the GPU at that
// place in every other host. For an all-to-all this is what NCCL calls PXN.
//
// The call is cut into stretches, each of which goes through these stages:
//
//   - Deal. The rank copies its input to its own inbox.
//   - Pack. It reads its share from all the inboxes of its host, and reduces them if the call does.
//   - Cross. The relay carries that share along the rank's rail, and puts the answer in its outbox.
//   - Collect. It copies its output from the outboxes.
//
// A ring or a tree has other stages inside the host (chain.go).
//
// No kernel waits, and none touches another rank's own buffers, so ranks may share GPUs in any way. Instead a host's ranks meet
// in each of the relay's parts. Two parts are under way at once, so a stage that reads what another rank wrote comes two parts
// later, and a box has four slots.
//
// An abort releases a stream at once, and its later calls then overwrite its boxes. So a call succeeds only once every rank of the
// host has learned that all reading is over.

import (
	"math/bits"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/sched"
	hostplan "goccl/core/internal/plan"
	"goccl/core/internal/reduce"
)

const (
	railLag, boxSlots = 2, 4
	railGrain         = 16 // elements; shares are padded to it, which aligns them
)

// fitsRails looks only at what all ranks agree on, but for an all-to-all's being even.
func (c *Comm) fitsRails(s *call.Signature) bool {
	each, bytes := c.RanksInARow, int(s.Count)*s.Type.Size()
	if s.Kind != call.AllReduce {
		bytes *= c.Size
	}
	banned := c.Peers.Rules.Banned[s.Kind]
	if each < 2 || each > sched.MaxRanks || c.PeerKernels.Load() || bytes < c.RailBytes || banned.Has("hierarchical") && !banned.Has("flat") {
		return false
	}
	switch s.Kind {
	case call.AllReduce, call.ReduceScatter: // A host's ranks must be a whole subtree of the fixed order.
		return s.Op != reduce.PreMulSum && (bits.OnesCount(uint(each)) == 1 || each == c.Size || c.goesByChain(s))
	default:
		return s.Kind == call.AllGather || s.Kind == call.AllToAll && bytes >= 4*c.RailBytes
	}
}

// mayGoByRail is also true of a call that fits rails that are not yet set up.
func (c *Comm) mayGoByRail(s *call.Signature) bool {
	return c.fitsRails(s) && (c.relay.yard.serves() == notSetUp || c.relay.yard.serves().takes(s.Kind))
}

// choosesLate reports whether a call must hear from the other ranks before it knows its parts. Only then does an all-to-all
// know that all their blocks are even too.
func (c *Comm) choosesLate(s *call.Signature) bool {
	return c.mayGoByRail(s) && (s.Kind == call.AllToAll || c.relay.yard.serves() == notSetUp)
}

// An arena is a share that is being packed, then the outbox's slots, and then the inbox's.
func (c *Comm) inboxSlot() int  { return min(c.RanksInARow, 4) * c.area() }
func (c *Comm) arenaBytes() int { return (1+boxSlots)*c.area() + boxSlots*c.inboxSlot() }

// journey is how one call goes by rail.
type journey struct {
	*call.Call
	comm   *Comm
	arenas []cuda.Ptr // of the host's ranks
	chains [][]uint8  // if it follows them

	hosts, host, each, place int
	size, wide               int // bytes in an element, and in one of a packed share

	first     int // elements of each block that have gone already
	length    int // of one share of a block, in a whole stretch
	stretches int
}

func (c *Comm) newJourney(whole *call.Call, first int) *journey {
	p := c
	j := &journey{Call: whole, comm: c, arenas: c.relay.yard.arenas, first: first, size: whole.Type.Size(), wide: whole.Type.Size(),
		hosts: p.Size / p.RanksInARow, host: p.Rank / p.RanksInARow, each: p.RanksInARow, place: p.Rank % p.RanksInARow}
	if call.Reduces(j.Kind) {
		j.wide = reduce.Accumulator(j.Type).Size()
	}
	switch j.Kind {
	case call.AllReduce:
		j.length = min(c.area()/j.wide, c.inboxSlot()/j.each/j.size)
	case call.ReduceScatter:
		j.length = min(c.area()/j.hosts/j.wide, c.inboxSlot()/p.Size/j.size)
	case call.AllGather:
		j.length = c.area() / j.hosts / j.size
	default:
		j.length = c.area() / p.Size / j.size
	}
	if c.goesByChain(&j.Signature) {
		j.chains, j.length = c.relay.yard.chains, min(j.length, c.inboxSlot()/j.boxes()/j.size)
	}
	j.length -= j.length % railGrain
	j.stretches = (int(j.Count) - first + j.span() - 1) / j.span()
	return j
}

// span is the elements of a block in a whole stretch. An all-reduce has one block, with a share for each rank of the host.
func (j *journey) span() int {
	if j.Kind == call.AllReduce {
		return j.each * j.length
	}
	return j.length
}

// lags are the parts between dealing and packing a stretch, and between that and collecting it.
func (j *journey) lags() (toPack, toCollect int) {
	lag := railLag
	if j.chains != nil {
		lag *= j.each - 1
	}
	if j.Kind != call.AllGather {
		toPack = lag
	}
	if j.Kind == call.AllReduce || j.Kind == call.AllGather {
		toCollect = lag
	}
	return toPack, toCollect
}

func (j *journey) parts() int {
	toPack, toCollect := j.lags()
	return j.stretches + toPack + toCollect + min(toCollect, railLag) // the last ones tell that collecting has ended
}

// stretch is the same run of elements in every block.
type stretch struct {
	*journey
	slot          int
	offset, bytes int // in a block
	share         int // elements, with padding
}

func (j *journey) stretch(i int) (s stretch, ok bool) {
	start := j.first + i*j.span()
	count := min(int(j.Count)-start, j.span())
	grains := j.span() / j.length * railGrain
	return stretch{j, i % boxSlots, start * j.size, count * j.size, (count + grains - 1) / grains * railGrain}, 0 <= i && i < j.stretches
}

func (s *stretch) user(side *call.Side, block int) cuda.Ptr {
	return device.Address(side.Block(block, s.size).Addr) + cuda.Ptr(s.offset)
}

func (s *stretch) packed(share int) cuda.Ptr {
	return s.arenas[s.place] + cuda.Ptr(share*s.share*s.wide)
}

func (s *stretch) outbox(place, share int) cuda.Ptr {
	return s.arenas[place] + cuda.Ptr((1+s.slot)*s.comm.area()+share*s.share*s.size)
}

func (s *stretch) inbox(place, share int) cuda.Ptr {
	return s.arenas[place] + cuda.Ptr((1+boxSlots)*s.comm.area()+s.slot*s.comm.inboxSlot()+share*s.share*s.size)
}

func (s *stretch) deal() (moves []move) {
	switch s.Kind {
	case call.AllReduce:
		return []move{copying(s.bytes, s.user(&s.In, 0), s.inbox(s.place, 0))}
	case call.AllGather:
		return nil
	}
	for block := range s.hosts * s.each {
		moves = append(moves, copying(s.bytes, s.user(&s.In, block), s.inbox(s.place, block)))
	}
	return moves
}

func (s *stretch) pack() (moves []move) {
	reduction := func(share, to int) move {
		m := move{bytes: s.share * s.size, sources: s.each}
		for place := range s.each {
			m.addrs = append(m.addrs, s.inbox(place, share))
		}
		m.addrs = append(m.addrs, s.packed(to))
		return m
	}
	switch s.Kind {
	case call.AllReduce:
		return []move{reduction(s.place, 0)}
	case call.AllGather:
		return []move{copying(s.bytes, s.user(&s.In, 0), s.packed(0))}
	}
	for host := range s.hosts {
		receiver := host*s.each + s.place
		if s.Kind == call.ReduceScatter {
			moves = append(moves, reduction(receiver, host))
			continue
		}
		for place := range s.each {
			to := s.packed(host*s.each + place)
			if host == s.host { // It never leaves the GPUs.
				to = s.user(&s.Out, host*s.each+place)
			}
			moves = append(moves, copying(s.bytes, s.inbox(place, receiver), to))
		}
	}
	return moves
}

// cross lays out the rail's call in pinned memory.
func (s *stretch) cross(p *part, buffer device.Pinned) {
	p.Length = s.share
	if s.Kind == call.AllToAll {
		p.Length *= s.each
	}
	side := func(onGPU cuda.Ptr, at, size int, split bool) (side call.Side, copies []transit) {
		bytes := p.Length * size
		block := func(i int) call.Block {
			return call.Block{Addr: unsafe.Pointer(&buffer.Memory[at+i*bytes]), Count: p.Length}
		}
		blocks := func(first, end int) transit {
			return transit{onGPU + cuda.Ptr(first*bytes), buffer.Addr + cuda.Ptr(at+first*bytes), (end - first) * bytes}
		}
		switch {
		case !split:
			return call.Side{First: block(0)}, []transit{blocks(0, 1)}
		case s.Kind != call.AllToAll:
			return call.Side{First: block(0)}, []transit{blocks(0, s.hosts)}
		}
		for host := range s.hosts {
			side.List = append(side.List, block(host))
		}
		side.List[s.host].Count = 0
		return side, []transit{blocks(0, s.host), blocks(s.host+1, s.hosts)}
	}
	p.In, p.fill = side(s.packed(0), scaleRoom, s.wide, call.SplitsInput(s.Kind))
	p.Out, p.drain = side(s.outbox(s.place, 0), scaleRoom+s.comm.area(), s.size, call.SplitsOutput(s.Kind))
}

func (s *stretch) collect() (moves []move) {
	switch s.Kind {
	case call.AllReduce:
		for place, each := 0, s.share*s.size; place*each < s.bytes; place++ {
			moves = append(moves, copying(min(each, s.bytes-place*each), s.outbox(place, 0), s.user(&s.Out, 0)+cuda.Ptr(place*each)))
		}
	case call.ReduceScatter:
		moves = []move{copying(s.bytes, s.outbox(s.place, 0), s.user(&s.Out, 0))}
	default:
		for sender := range s.hosts * s.each {
			if host := sender / s.each; s.Kind == call.AllGather {
				moves = append(moves, copying(s.bytes, s.outbox(sender%s.each, host), s.user(&s.Out, sender)))
			} else if host != s.host {
				moves = append(moves, copying(s.bytes, s.outbox(s.place, sender), s.user(&s.Out, sender)))
			}
		}
	}
	return moves
}

// part has no Length if no stretch crosses in it.
func (j *journey) part(i int, buffer device.Pinned) *part {
	p := &part{Leg: Leg{Call: call.Call{Signature: j.Signature, Timeout: j.Timeout}, Team: hostplan.Rail}}
	toPack, toCollect := j.lags()
	climbs, descends := j.chains != nil && toPack > 0, j.chains != nil && toCollect > 0
	if climbs {
		p.before = j.climb(i)
	} else if s, ok := j.stretch(i); ok {
		p.before = s.deal()
	}
	if s, ok := j.stretch(i - toPack); ok {
		s.cross(p, buffer)
		if !climbs {
			p.before = append(p.before, s.pack()...)
		}
	}
	if descends {
		p.after = j.descend(i - toPack)
	} else if s, ok := j.stretch(i - toPack - toCollect); ok {
		p.after = s.collect()
	}
	return p
}
