package proxy

// This file carries the two connections between a kernel and the reducing servers. Their peer's number is the communicator's size.

import (
	"slices"
	"time"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/host"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// Servers is a rank's way to them. The zero value has none.
type Servers struct {
	host.Reducer
	Accumulates bool // the rank speaks for several, so it sends their accumulators
}

// A stamp for the servers has the call's type and operator in its low bits, since nothing else tells them to a proxy.
const typeBits, opBits = 5, 4

// StampForServers keeps the rest of a stamp.
func StampForServers(stamp uint32, t reduce.Type, op reduce.Op) uint32 {
	return (stamp<<opBits|uint32(op))<<typeBits | uint32(t)
}

// explainWithin is how long the monitor has to find a disagreement that a server has seen. Only it can show both calls.
const explainWithin = 5 * time.Second

// exchangeWithServers needs no credit from the kernel. That takes a lane's results before it sends more, and its ring has room for all.
func (p *Proxy) exchangeWithServers() {
	for key, r := range p.toServers.all {
		if key.sends {
			p.submitTiles(r)
		} else {
			p.deliverResults(r)
		}
	}
}

func (p *Proxy) submitTiles(r *ring) {
	for lane := range r.counts {
		for tile, payload, filled := r.nextTile(lane); filled; tile, payload, filled = r.nextTile(lane) {
			t := host.Tile{
				Lane: lane, Call: transport.Header{uint64(tile.Stamp), uint64(tile.Seq), tile.Length}, Data: slices.Clone(payload),
				Type: reduce.Type(tile.Stamp % (1 << typeBits)), Op: reduce.Op(tile.Stamp >> typeBits % (1 << opBits)),
			}
			t.Partial, t.Count = p.Servers.Accumulates || t.Op == reduce.PreMulSum, len(payload)/t.Type.Size()
			if t.Partial {
				t.Count = len(payload) / reduce.Accumulator(t.Type).Size()
			}
			p.Servers.Submit(t)
			r.counts[lane]++
			r.credit.Consumed[lane].Store(r.counts[lane])
			r.credit.Flushed[lane].Store(r.counts[lane])
			p.progress.Moved, p.progress.Provided = true, p.progress.Provided|1<<kernels.Room
		}
	}
}

func (p *Proxy) deliverResults(r *ring) {
	for result, ok := p.Servers.Result(); ok; result, ok = p.Servers.Result() {
		p.progress.Moved = true
		if result.Differs {
			err := fault.New(fault.Mismatch, "rank %d has sent the reducing servers data of another call than rank %d's.\n"+
				"This communicator has failed. Make calls, and replay graphs, in the same order on every rank.", result.Rank, p.comm.Rank)
			time.AfterFunc(explainWithin, func() { p.fail(err) })
			continue
		}
		tile := kernels.Tile{Stamp: uint32(result.Call[0]), Seq: uint32(result.Call[1]), Length: result.Call[2], Bytes: len(result.Data)}
		copy(r.payload(r.Index(result.Lane, r.counts[result.Lane]), kernels.Simple, len(result.Data)), result.Data)
		r.header(r.Index(result.Lane, r.counts[result.Lane])).Write(r.counts[result.Lane], tile)
		r.counts[result.Lane]++
		p.progress.Provided |= 1 << kernels.Data
	}
}
