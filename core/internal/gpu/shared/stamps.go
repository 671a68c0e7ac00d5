package shared

// What the witnesses of calls on the board, and over peer memory, look at.

import (
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/trace"
)

// stamped is the times of a call's kernels, on their leader's GPU.
type stamped struct {
	kernels.Times
	leader int
}

func (o *op) stamped() stamped {
	return stamped{o.cell.stamp.Read(), name(o.entry.leader.Load()).rank()}
}

// witnessOp follows a call that has just got its slot. Its run begins with its ready flag, and its channel is the leader's kernels.
func (c *Comm) witnessOp(o *op, span *trace.Span) {
	r, kept, collective := o.ref(), o.times, !call.PointToPoint(o.entry.Kind)
	choice := trace.Choice{Seq: o.entry.Seq, Protocol: trace.Simple, Channels: 1}
	if collective {
		choice.Algorithm = "shared GPU"
	}
	if o.capture != nil {
		span.Capture(choice)
		return
	}
	c.follow(span, collective, func() sighting {
		seen := sighting{Choice: choice}
		seen.over, seen.err = r.outcome()
		c.mu.Lock()
		defer c.mu.Unlock()
		seen.begun = r.current() == nil
		if !seen.begun && !c.freed {
			seen.begun, *kept = c.board.ready(o.name), o.stamped()
		}
		seen.stamps, seen.stamper = []kernels.Times{kept.Times}, kept.leader
		return seen
	})
}

// stamp has the leader's stream write the time in the cells of the members that are traced.
func (d *device) stamp(c *Comm, members []name, at cuda.Ptr, stream cuda.Stream) error {
	d.stamps.Count = 0
	for _, n := range members {
		if c.board.entry(n).traced {
			d.stamps.At[d.stamps.Count] = c.flags(n) + at
			d.stamps.Count++
		}
	}
	if d.stamps.Count == 0 {
		return nil
	}
	return d.Launch(stream, d.functions[kernels.StampTime], oneThread, kernels.Bytes(&d.stamps))
}

// stampRoom returns zeroed memory for one kernel's channels.
func (c *Comm) stampRoom(d *device) (pinned, error) {
	const roomsAtOnce = 32
	all, bytes := &c.witnesses, c.peers.Channels()*sizeOf[kernels.ChannelStamp]()
	all.mu.Lock()
	defer all.mu.Unlock()
	if len(all.spare) == 0 {
		p, err := c.pins.add(d, roomsAtOnce*bytes)
		if err != nil {
			return pinned{}, err
		}
		for i := range roomsAtOnce {
			all.spare = append(all.spare, p.cut(i*bytes, bytes))
		}
	}
	room := all.spare[len(all.spare)-1]
	all.spare = all.spare[:len(all.spare)-1]
	clear(room.memory)
	return room, nil
}

// witnessFlight follows a kernel that has been launched.
func (c *Comm) witnessFlight(f flight, span *trace.Span, chosen sched.Choice, room pinned) {
	choice := trace.Choice{Seq: f.seq, Algorithm: chosen.Algorithm, Protocol: chosen.Protocol.String(), Channels: chosen.Channels}
	if f.graph != nil {
		span.Capture(choice)
		return
	}
	stamps := unsafe.Slice((*kernels.ChannelStamp)(unsafe.Pointer(&room.memory[0])), chosen.Channels)
	times := make([]kernels.Times, len(stamps))
	c.follow(span, true, func() sighting {
		seen := sighting{Choice: choice, stamps: times, stamper: c.params.Rank}
		seen.over, seen.err = f.outcome()
		way := stamps[0].Way.Load()
		seen.begun = way != 0
		if way == kernels.InPlace {
			seen.Algorithm, seen.Protocol = "in place", trace.Simple
		}
		for i := range stamps {
			times[i] = stamps[i].Read()
		}
		if seen.over {
			c.witnesses.spare = append(c.witnesses.spare, room)
		}
		return seen
	})
}
