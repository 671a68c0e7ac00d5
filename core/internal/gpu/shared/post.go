package shared

import (
	"math/bits"
	"math/rand/v2"
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/trace"
)

// post publishes a call and sets it.ref, or does nothing if this rank is too far ahead.
func (c *Comm) post(s *session, it *item) error {
	d := s.device
	if c.aborted.Load() {
		return c.params.Err()
	}
	collective := !call.PointToPoint(it.Kind)
	if m, _, turn := c.board.meeting(c.seq + 1); collective && m.turn.Load() != turn {
		return nil
	}
	if err := c.setUp(d); err != nil {
		return err
	}
	graph, err := c.captureOf(d, it.capture)
	if err != nil {
		return err
	}
	o, err := c.occupy(d, it, graph)
	if o == nil {
		return err
	}
	it.ref = o.ref()
	if it.span != nil {
		c.witnessOp(o, it.span)
	}
	if c.mayBounce(o, it) {
		c.bounce(d, o, it)
	}
	if collective {
		o.order().add(o, it.blocking)
	}
	// The signal comes first: whoever sees the post may wait for it.
	if err := c.signalReady(d, o, it); err != nil {
		return err
	}
	if collective {
		err = c.meet(o)
	} else {
		err = c.pairUp(o)
	}
	if err != nil {
		return err
	}
	if o.leads() && o.bounced {
		c.unbounce(o, it)
	}
	mayStage := it.staged && o.mailbox == 0 && !o.bounced
	if o.leads() || mayStage || o.undelivered && !it.blocking {
		o.pending = true
		d.pending = append(d.pending, o)
	}
	return nil
}

func (c *Comm) setUp(d *device) error {
	if err := c.pinCell(d, 0); err != nil {
		return err
	}
	return c.allocateVerdict(d)
}

const deliveryVerdictAt = 8

func (c *Comm) allocateVerdict(d *device) (err error) {
	if c.verdict == 0 {
		c.verdict, err = d.Alloc(deliveryVerdictAt + 8)
		c.refusal = rand.Uint64() // Unlike whatever the new word holds, so it needs no clearing.
	}
	return err
}

// occupy puts a call in a slot, if one is free.
func (c *Comm) occupy(d *device, it *item, graph *capture) (*op, error) {
	behind, behindOther := d.joinsAhead(c, graph != nil)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.aborted.Load() { // Abort releases only the calls that it finds.
		return nil, c.params.Err()
	}
	small := graph == nil && it.Kind == call.Send && it.in.count*it.Type.Size() <= mailboxBytes
	if small && c.mailboxDue() {
		return nil, nil
	}
	o := c.takeSlot()
	switch {
	case o == nil && len(c.live) == 0:
		return nil, fault.New(fault.System, "graphs hold %d calls of this communicator, which is the limit", maxSlots-1)
	case o == nil:
		return nil, nil
	}
	c.ids++
	record := c.journal.Add(&it.Call, c.params.Rank, c.params.Size)
	if !call.PointToPoint(it.Kind) {
		c.seq++
		record.Seq, c.led = c.seq, c.seq
		c.journal.AddLead(call.Lead{Seq: c.seq, By: -time.Duration(trace.Now())}) // ranks of a board share a clock
	}
	o.use = use{stream: cuda.Stream(it.Stream), timeout: it.Timeout, number: it.number, capture: graph, watchID: c.ids}
	o.copiesIn, o.copiesOut = o.copiesIn[:0], o.copiesOut[:0]
	e := o.entry
	e.joinedAt.Store(0)
	e.Record, e.buffers, e.factor, e.id, e.value = *record, it.buffers, it.Scale, c.ids, o.value
	e.captured, e.behind, e.behindOther = graph != nil, behind, behindOther
	e.flown = c.flown()
	e.traced = it.span != nil && graph == nil
	if e.traced {
		o.times, o.cell.stamp = new(stamped), kernels.Stamp{}
	}
	e.leader.Store(0)
	e.launched.Store(o.value - 1)
	e.granted.Store(0)
	e.steps.Store(0)
	e.stagers.Store(0)
	copy(c.board.lists(o.name), it.lists)
	if graph != nil {
		o.cell.done.value.Store(o.value) // as between replays
		c.captured = append(c.captured, o)
		return o, nil
	}
	if box := bits.TrailingZeros32(^c.mailUsed); small && box < mailboxes {
		o.mailbox, e.traced = 1<<box, false // it ends before the leader's kernel begins
		c.mailUsed |= o.mailbox
		e.in = block{addr: cuda.Ptr(box * mailboxBytes), count: it.in.count, export: mail}
	}
	c.live = append(c.live, o)
	return o, nil
}

// mailboxDue reports whether all mailboxes are full, but one only until the GPU catches up. A send must wait for that
// one: two ranks that each send and then receive would deadlock without. It needs both locks.
func (c *Comm) mailboxDue() bool {
	if bits.OnesCount32(c.mailUsed) == mailboxes {
		c.reap()
	}
	return bits.OnesCount32(c.mailUsed) == mailboxes &&
		slices.ContainsFunc(c.live, func(o *op) bool { return o.mailbox != 0 && o.launched() })
}

// signalReady has the call's stream raise its ready flag, after copying its input to a mailbox or the bounce buffer if need be.
func (c *Comm) signalReady(d *device, o *op, it *item) error {
	if err := c.pinCell(d, o.name); err != nil {
		return err
	}
	if err := c.begin(d, o.capture, o.stream); err != nil {
		return err
	}
	if o.mailbox != 0 && it.in.count > 0 {
		box, err := c.reach(d, c.params.Rank, o.entry.in, nil)
		if err != nil {
			return err
		}
		o.copiesIn = append(o.copiesIn, byteCopy{it.in.addr, box, it.in.count * it.Type.Size()})
	}
	if err := d.awaitEarlier(o); err != nil {
		return err
	}
	d.batch.start(d, c, o.stream)
	flags := c.flags(o.name)
	if o.bounced && o.capture == nil && fitSolo(o.copiesIn) { // One entry less in the driver's queue lets a host run further ahead.
		d.signal.Reset()
		d.signal.Add(flags+readyAt, o.value)
		d.batch.work.Solo = d.signalFor(o).Solo()
		return d.launchCopies(o.copiesIn)
	}
	if err := d.launchCopies(o.copiesIn); err != nil {
		return err
	}
	if o.capture != nil {
		d.write(flags+replayedAt, 1)
		d.write(flags+doneAt, o.value-1)
	}
	d.write(flags+readyAt, o.value)
	if err := d.flush(o.stream); err != nil {
		return err
	}
	return o.capture.end(d, o.stream)
}

// joinsAhead reports whether this process has enqueued a wait for a call that is still not launched: on c, or on
// another communicator. Waits in a graph hold up only what is captured.
func (d *device) joinsAhead(c *Comm, captured bool) (here, elsewhere bool) {
	over := func(r ref) bool { return r.current() == nil || r.op.comm.released.Load() || r.op.launched() }
	first := 0
	for first < len(d.joins) && over(d.joins[first]) {
		first++
	}
	d.joins = d.joins[:copy(d.joins, d.joins[first:])]
	for _, r := range d.joins {
		found := &elsewhere
		if r.op.comm == c {
			found = &here
		}
		*found = *found || !over(r) && (r.op.capture != nil) == captured
	}
	return here, !captured && (elsewhere || d.flying())
}
