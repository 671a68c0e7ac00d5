package sched

import (
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/device"
)

// Post shows a collective to the other ranks, and returns its sequence number. That is zero if this rank is too far ahead of
// another, or of its GPU.
func (c *endpoint) Post(made *call.Call, captured bool) (seq uint64, err error) {
	record := call.Record{Signature: made.Signature, Rank: c.Rank, Seq: c.own.posted.Load() + 1}
	if record.Seq > c.room { // A post may be overwritten once every rank has made the next, and so has compared it.
		slowest := slices.MinFunc(c.ranks, func(a, b *rankState) int { return int(a.posted.Load() - b.posted.Load()) })
		c.room = slowest.posted.Load() + postsKept - 1
	}
	c.mu.Lock()
	full := !captured && c.unfinished()+int(record.Seq-c.Launched()) > inFlight
	c.latest = launchRecord{Record: record, timeout: made.Timeout}
	c.mu.Unlock()
	if full || record.Seq > c.room {
		return 0, nil
	}
	p := &c.own.posts[record.Seq%postsKept]
	p.Record, p.captured = record, captured
	for i := 0; made.Count == call.Uneven && i < c.size; i++ {
		p.in[i], p.out[i] = int64(made.In.CountOf(i)), int64(made.Out.CountOf(i))
	}
	c.own.posted.Store(record.Seq)
	for rank, s := range c.ranks {
		if rank != c.Rank && s.posted.Load() >= record.Seq && err == nil {
			err = c.agree(p, &s.posts[record.Seq%postsKept])
		}
	}
	return record.Seq, err
}

func (p *post) count(list *[MaxRanks]int64, i int) int64 {
	if p.Count == call.Uneven {
		return list[i]
	}
	return p.Count
}

func (c *endpoint) agree(a, b *post) error {
	if !c.lengthsAgree(a, b) || !c.lengthsAgree(b, a) {
		return call.Mismatch(a.Record, b.Record)
	}
	return device.Mismatch(device.Posted{Record: &a.Record, Captured: a.captured}, device.Posted{Record: &b.Record, Captured: b.captured})
}

// lengthsAgree compares what one rank sends with what the other expects.
func (c *endpoint) lengthsAgree(from, to *post) bool {
	switch kind, root := from.Kind, int(from.Root); {
	case kind == call.AllToAll, kind == call.Gather && to.Rank == root, kind == call.Scatter && from.Rank == root:
		return from.count(&from.in, to.Rank) == to.count(&to.out, from.Rank)
	case kind == call.AllGather || kind == call.ReduceScatter:
		return from.Count == to.Count && (from.Count != call.Uneven ||
			kind == call.AllGather && from.out == to.out || kind == call.ReduceScatter && from.in == to.in)
	default:
		return true
	}
}

// Clear says that no wait of this process is ahead of a posted call, so its kernel needs only its launch.
func (c *endpoint) Clear(seq uint64) { c.own.cleared.Store(max(c.own.cleared.Load(), seq)) }

// WillEnd reports whether a posted call's kernel will end whatever else this process has yet to enqueue.
func (c *endpoint) WillEnd(seq uint64) bool {
	return !slices.ContainsFunc(c.ranks, func(s *rankState) bool {
		status := &s.pinned.status
		running := uint32(status.Waiting.Load()) == uint32(seq) || status.Ended.Load() >= seq
		return s != c.own && s.cleared.Load() < seq && !running
	})
}

// Launched is the sequence number of the last launch. Calls must be launched in the order of their numbers.
func (c *endpoint) Launched() uint64 { return c.launched.Load() }
