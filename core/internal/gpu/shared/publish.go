package shared

import (
	"math/bits"
	"slices"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
)

// publish shows a call in the control block and sets it.ref, or does nothing if this rank is too far ahead.
func (c *Comm) publish(it *item) error {
	d := c.engine()
	if c.Aborted() {
		return c.Err()
	}
	collective := !call.PointToPoint(it.Kind)
	if m, _, turn := c.control.rendezvous(c.seq + 1); collective && m.turn.Load() != turn {
		return nil // The rendezvous slot still belongs to an earlier collective, so the caller tries again.
	}
	if err := c.setUp(d); err != nil {
		return err
	}
	graph, err := c.GraphOf(it.Capture)
	if err != nil {
		return err
	}
	o, err := c.occupy(d, it, graph)
	if o == nil {
		return err
	}
	it.ref, it.Group.Started = o.ref(), true
	if it.Span != nil {
		c.trace(o, it.Span)
	}
	if c.mayBounce(o, it) {
		c.bounce(d, o, it)
	}
	if collective {
		o.order.add(o, it.Group.Blocking)
	}
	// The signal comes first: whoever sees the post may wait for it.
	if err := c.signalReady(d, o, it); err != nil {
		return err
	}
	if collective {
		err = c.matchCollective(o)
	} else {
		err = c.matchMessage(o)
	}
	if err != nil {
		return err
	}
	if o.leads() && o.bounced {
		c.unbounce(o, it)
	}
	mayStage := it.PeerCannotMap && o.inline == 0 && !o.bounced
	if o.leads() || mayStage || o.undelivered && !it.Group.Blocking {
		o.pending = true
		d.pending = append(d.pending, o)
	}
	return nil
}

func (c *Comm) setUp(d *engine) error {
	if err := c.pinCell(d, 0); err != nil {
		return err
	}
	return c.gate.Allocate(d.Device)
}

// occupy puts a call in a slot. It returns no op and no error if the call must wait for one.
func (c *Comm) occupy(d *engine, it *item, graph *device.Graph) (*op, error) {
	behind, behindOther := d.JoinsAhead(c.Comm, graph != nil)
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if c.Aborted() { // Abort releases only the calls that it finds.
		return nil, c.Err()
	}
	small := graph == nil && it.Kind == call.Send && it.Buffers.In.Count*it.Type.Size() <= InlineBytes
	if small {
		due := c.inlineBufferDue()
		if due {
			return nil, nil
		}
	}
	o := c.takeSlot()
	switch {
	case o == nil && len(c.live) == 0:
		return nil, fault.New(fault.System, "graphs hold %d calls of this communicator, which is the limit", maxSlots-1)
	case o == nil:
		return nil, nil
	}
	id, seq := c.NextID(), uint64(0)
	if !call.PointToPoint(it.Kind) {
		c.seq++
		seq = c.seq
	}
	record := c.AddToJournal(&it.Request.Call, seq)
	if seq != 0 {
		c.RecordCallTime(seq)
	}
	o.use = use{stream: cuda.Stream(it.Stream), timeout: it.Timeout, number: it.Number, graph: graph, order: c.orderOf(graph), watchID: id}
	o.copiesIn, o.copiesOut = o.copiesIn[:0], o.copiesOut[:0]
	e := o.entry
	e.joinedAt.Store(0)
	e.Record, e.Buffers, e.factor, e.id, e.value = *record, it.Buffers, it.Scale, id, o.value
	e.captured, e.behind, e.behindOther = graph != nil, behind, behindOther
	e.traced = it.Span != nil && graph == nil
	if e.traced {
		o.times, o.cell.stamp = new(stamped), kernels.Stamp{}
	}
	e.leader.Store(0)
	e.launched.Store(o.value - 1)
	e.granted.Store(0)
	e.steps.Store(0)
	e.stagers.Store(0)
	copy(c.control.lists(o.slot), it.Lists)
	if graph != nil {
		o.cell.done.value.Store(o.value) // as between replays
		c.captured = append(c.captured, o)
		return o, nil
	}
	if buffer := bits.TrailingZeros32(^c.inlineUsed); small && buffer < InlineBuffers {
		o.inline, e.traced = 1<<buffer, false // The send ends before the leader's kernel begins, so it needs no stamps.
		c.inlineUsed |= o.inline
		e.In = device.Block{Addr: cuda.Ptr(buffer * InlineBytes), Count: it.Buffers.In.Count, Export: inlined}
	}
	c.live = append(c.live, o)
	return o, nil
}

// inlineBufferDue reports whether all inline buffers are full, but one will be free as soon as the GPU catches up. A small send must
// wait for that one, or two ranks that each send and then receive could deadlock. It needs both locks.
func (c *Comm) inlineBufferDue() bool {
	if bits.OnesCount32(c.inlineUsed) == InlineBuffers {
		c.reap()
	}
	return bits.OnesCount32(c.inlineUsed) == InlineBuffers &&
		slices.ContainsFunc(c.live, func(o *op) bool { return o.inline != 0 && o.launched() })
}

// signalReady has the call's stream raise its ready flag. If the call has an inline buffer or a region of the bounce buffer, the
// stream first copies the input there.
func (c *Comm) signalReady(d *engine, o *op, it *item) error {
	if err := c.pinCell(d, o.slot); err != nil {
		return err
	}
	if err := c.Begin(o.graph, o.stream); err != nil {
		return err
	}
	if o.inline != 0 && it.Buffers.In.Count > 0 {
		buffer, err := c.reach(c.Rank, o.entry.In, nil)
		if err != nil {
			return err
		}
		o.copiesIn = append(o.copiesIn, byteCopy{it.Buffers.In.Addr, buffer, it.Buffers.In.Count * it.Type.Size()})
	}
	if err := d.awaitEarlier(o); err != nil {
		return err
	}
	d.Batch.Start(o.stream, c.gate)
	flags := c.flags(o.slot)
	if o.bounced && o.graph == nil && fitSingleBlock(o.copiesIn) { // One entry less in the driver's queue lets a host run further ahead.
		d.signal.Reset()
		d.signal.Add(flags+readyAt, o.value)
		d.Batch.Work.SingleBlock = d.signalFor(o).SingleBlock()
		return d.launchCopies(o.copiesIn)
	}
	if err := d.launchCopies(o.copiesIn); err != nil {
		return err
	}
	if o.graph != nil {
		d.AddWrite(flags+replayedAt, 1)
		d.AddWrite(flags+doneAt, o.value-1)
	}
	d.AddWrite(flags+readyAt, o.value)
	if err := d.Flush(o.stream); err != nil {
		return err
	}
	return o.graph.End(d.Device, o.stream)
}
