package proxy

// This file collects the frames of calls that are traced.

import (
	"slices"

	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/host"
	"goccl/core/internal/trace"
)

// Call says whose frames are meant: a collective's, or those of the messages with one peer, direction and tag.
type Call struct {
	Seq uint32 // the low bits of a collective's

	IsMessage bool
	trace.Direction
	Tag uint32
}

// Trace is the frames of one call. A frame that arrives before the call is made is left out.
type Trace struct {
	call   Call
	left   int // bytes of a message
	frames map[int][]trace.Frame
}

// Trace begins to collect a call's frames. Messages that are alike take their frames in turn, each for its length in bytes.
func (p *Proxy) Trace(call Call, bytes int) *Trace {
	t := &Trace{call: call, left: bytes, frames: map[int][]trace.Frame{}}
	p.comm.WithRawLinks(func(host.RawLinks) {
		if p.traced == nil {
			p.traced = map[Call][]*Trace{}
		}
		p.traced[call] = append(p.traced[call], t)
	})
	return t
}

// EndTrace returns the frames of a call that is over, by channel. A message has one channel. The trace may be nil.
func (p *Proxy) EndTrace(t *Trace) map[int][]trace.Frame {
	if t == nil {
		return nil
	}
	p.comm.WithRawLinks(func(host.RawLinks) { p.forget(t) })
	return t.frames
}

func (p *Proxy) forget(t *Trace) {
	p.traced[t.call] = slices.DeleteFunc(p.traced[t.call], func(other *Trace) bool { return other == t })
	if len(p.traced[t.call]) == 0 {
		delete(p.traced, t.call)
	}
}

func (p *Proxy) traceClock() int64 {
	if len(p.traced) == 0 {
		return 0
	}
	return trace.Now()
}

func (p *Proxy) trace(r *ring, rank int, sends bool, lane int, tile kernels.Tile, start int64) {
	if start == 0 {
		return
	}
	call, direction := Call{Seq: tile.Seq}, trace.Direction{Peer: rank, Sends: sends}
	if r.ForMessages {
		call, lane = Call{IsMessage: true, Direction: direction, Tag: tile.Stamp}, 0
	}
	if len(p.traced[call]) == 0 {
		return
	}
	t := p.traced[call][0]
	t.frames[lane] = append(t.frames[lane], trace.Frame{Direction: direction, Bytes: tile.Bytes, Start: start, End: trace.Now()})
	t.left -= tile.Bytes
	if r.ForMessages && t.left <= 0 {
		p.forget(t)
	}
}
