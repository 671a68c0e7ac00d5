package shared

// This file answers the reclaimer and the deadlock rule, as a device.Client.

import (
	"maps"
	"slices"

	"goccl/core/internal/gpu/device"
)

// Busy reports whether a replay has reached one of the communicator's calls, and not finished it. It needs either lock.
func (c *Comm) Busy() bool {
	return !c.AbortFinished() && slices.ContainsFunc(c.captured, func(o *op) bool { return !o.orphan && !o.done() })
}

func (c *Comm) Stuck() bool {
	replayedAgain := func(o *op) bool { return o.cell.replayed.Swap(0) != 0 }
	return c.Busy() && !slices.ContainsFunc(c.captured, replayedAgain)
}

func (c *Comm) MayHoldAStream() bool {
	return slices.ContainsFunc(c.live, func(o *op) bool { return (o.joined || o.steps > 0) && !o.ended() })
}

// DropGraphs frees the slots of captured calls. A slot must also wait for its leader's graph to go, since that writes its flags.
func (c *Comm) DropGraphs() (err error) {
	maps.DeleteFunc(c.graphOrders, func(graph *device.Graph, _ *order) bool { return graph.Destroyed() })
	c.captured = slices.DeleteFunc(c.captured, func(o *op) bool {
		if !o.orphan && o.graph.Destroyed() {
			o.orphan = true
			if o.pending {
				err = errUnjoined
			} else if o.leads() {
				c.tellMembersDropped(o)
			}
		}
		// After an abort the slot must stay as it is, because outcome takes a recycled one for a success.
		if !o.orphan || o.pending || o.entry.dropped.Load() != o.value || c.Aborted() {
			return false
		}
		c.recycle(o)
		return true
	})
	return err
}

func (c *Comm) tellMembersDropped(leader *op) {
	for _, n := range c.control.members(leader.slot, leader.entry.Kind) {
		e := c.control.entry(n)
		e.dropped.Store(e.value)
	}
}

// Close ignores errors: they mean that the context is lost, and with it what was to be freed.
func (c *Comm) Close() {
	d := c.engine()
	d.pending = slices.DeleteFunc(d.pending, func(o *op) bool {
		if o.comm == c {
			d.settle(o)
		}
		return o.comm == c
	})
	d.joins = slices.DeleteFunc(d.joins, func(r ref) bool { return r.op.comm == c })
	for i := range d.bounces {
		d.bounces[i].forget(c)
	}
	c.Mu.Lock()
	c.freed = true
	c.reap()
	c.Mu.Unlock()

	for index, addr := range c.segments {
		if addr != 0 {
			_ = d.Unpin(c.control.segment(index))
		}
	}
	for rank, addr := range c.inlineAddrs {
		if addr != 0 {
			_ = d.Unpin(c.control.inlineBuffers(rank))
		}
	}
	c.gate.Free(d.Device)
}
