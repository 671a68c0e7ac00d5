package shared

import (
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
)

// order is what a collective must follow, whatever its stream. A communicator has one for its eager calls, and one in each graph.
type order struct {
	previous  ref // the latest collective
	started   ref // the latest whose caller did not join it at once
	joined    ref // the latest that some stream follows
	delivered ref // the latest whose output a stream copies out of the bounce buffer
}

// orderOf needs the device's lock.
func (c *Comm) orderOf(graph *device.Graph) *order {
	if graph == nil {
		return &c.eagerOrder
	}
	if c.graphOrders[graph] == nil {
		c.graphOrders[graph] = new(order)
	}
	return c.graphOrders[graph]
}

// add makes a collective the latest.
func (ord *order) add(o *op, blocking bool) {
	o.previous, ord.previous = ord.previous, o.ref()
	previous := o.previous.current()
	o.follows = previous == nil || previous.precedes(o.stream)
	if !blocking {
		ord.started = o.ref()
	}
}

// markJoined notes that later work on a stream follows the call.
func (o *op) markJoined(stream cuda.Stream) {
	o.joinedOn, o.joined = stream, true
	if call.PointToPoint(o.entry.Kind) {
		return
	}
	ord := o.order
	if latest := ord.joined.current(); latest == nil || latest.entry.Seq < o.entry.Seq {
		ord.joined = o.ref()
	}
	if o.delivers {
		if latest := ord.delivered.current(); latest == nil || latest.entry.Seq < o.entry.Seq {
			ord.delivered = o.ref()
		}
	}
}

// earlierReceive is the latest receive before o, with its stream, peer and tag, whose output is still in the bounce buffer and which
// the given stream does not follow. Such receives are matched in order, so a program may wait for the last one alone.
func (o *op) earlierReceive(stream cuda.Stream) *op {
	if o.entry.Kind != call.Recv || o.graph != nil {
		return nil
	}
	c := o.comm
	c.Mu.Lock()
	defer c.Mu.Unlock()
	for _, other := range slices.Backward(c.live) {
		if other.delivers && other.number < o.number && other.entry.Kind == call.Recv && other.stream.Same(o.stream) &&
			other.entry.Root == o.entry.Root && other.entry.Tag == o.entry.Tag && !other.ended() && !other.precedes(stream) {
			return other
		}
	}
	return nil
}

// awaitEarlier has an eager collective's stream wait for earlier ones on other streams. The leader orders its own kernels, but not
// the copies into and out of a bounce buffer. A graph needs none of this, since a communicator's nodes in it form one chain.
func (d *engine) awaitEarlier(o *op) error {
	if o.graph != nil || call.PointToPoint(o.entry.Kind) {
		return nil
	}
	await := func(earlier ref) {
		if p := earlier.current(); p != nil && !p.precedes(o.stream) && !p.ended() {
			d.AddWait(o.comm.flags(p.slot)+p.lastFlag(), p.value)
		}
	}
	await(o.order.delivered)
	if o.bounced {
		await(o.order.joined)
	}
	return d.Flush(o.stream)
}
