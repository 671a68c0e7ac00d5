package relay

import (
	"cmp"
	"context"
	"sync/atomic"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/trace"
	"goccl/internal/clock"
)

// transfer is one relayed call.
type transfer struct {
	cutting
	comm     *Comm
	device   *device.Device
	record   call.Record
	id       uint64
	course   *trace.Progress // or nil
	buffers  [2]device.Pinned
	borrowed device.Pinned // by a message
	enqueued bool          // its caller has enqueued the copies
	event    cuda.Event    // if not: follows first the earlier work on its stream, and then its own latest fill

	journey *journey // if it goes by rail; it then has its own parts

	scale     uint64 // read from the GPU
	mostParts int    // of any rank
	allEven   bool   // every rank has this one's Count

	busy  atomic.Bool
	ended poll.Event
	err   error // set before busy is cleared
}

// sequence names the calls that run one after another: all collectives, or the messages that could be taken for each other.
type sequence struct {
	kind      call.Kind // zero for collectives
	peer, tag int32
}

func (t *transfer) sequence() sequence {
	if !call.PointToPoint(t.Kind) {
		return sequence{}
	}
	return sequence{t.Kind, t.Root, t.Tag}
}

func (c *Comm) startTransfer(d *device.Device, it *device.Call, atOnce bool) (_ *transfer, err error) {
	whole := &it.Call
	t := &transfer{cutting: c.cut(whole), comm: c, device: d, enqueued: atOnce}
	t.record = call.Record{Signature: t.Signature, Rank: c.Rank}
	if !call.PointToPoint(t.Kind) {
		c.seq++
		t.record.Seq, t.Tag = c.seq, int32(c.seq)
		if t.buffers, err = c.sharedBuffers(d); err != nil {
			return nil, err
		}
	}
	if atOnce && c.mayGoByRail(&t.Signature) {
		t.takeRails(0)
	} else if !atOnce {
		if t.event, err = d.NewEvent(); err != nil {
			return nil, err
		}
		if err = d.Record(cuda.Stream(t.Stream), t.event, false); err != nil {
			_ = d.DestroyEvent(t.event)
			return nil, err
		}
		d.BackgroundCalls++
	}

	t.course = it.Span.Progress()
	t.busy.Store(true)
	c.Mu.Lock()
	r := c.relay
	if r.transfers == nil {
		r.transfers, r.latest = map[uint64]*transfer{}, map[sequence]*transfer{}
	}
	before := r.latest[t.sequence()]
	t.id = c.NextID()
	c.AddUserLocked()
	c.AddToJournal(whole, t.record.Seq)
	r.transfers[t.id], r.latest[t.sequence()] = t, t
	if c.Aborted() {
		r.release() // the flags may be new
	}
	c.Mu.Unlock()
	go t.run(before) // now, since a stream's queue may fill with what follows
	if atOnce {
		return t, t.enqueue(cuda.Stream(t.Stream), c.Holds.Argument(it.Number, false))
	}
	return t, nil
}

// takeRails leaves out so many elements of each block.
func (t *transfer) takeRails(first int) {
	t.journey = t.comm.newJourney(&t.Call, first)
	t.parts = t.journey.parts()
}

func (t *transfer) part(i int) *part {
	if t.journey != nil {
		return t.journey.part(i, t.buffers[i%2])
	}
	return t.cutting.part(i, t.buffers[i%2])
}

// enqueue keeps a part's fill ahead of the wait for the one before it.
func (t *transfer) enqueue(s cuda.Stream, hold kernels.Hold) (err error) {
	d, r := t.device, t.comm.relay
	d.Mark(t.comm.Comm, s)
	if r.tail == 0 {
		r.tail, err = d.NewEvent()
	} else {
		err = d.Await(s, r.tail, false)
	}
	var previous *part
	for i := 0; i <= t.parts && err == nil; i++ {
		var next *part
		if i < t.parts {
			next = t.part(i)
			if err = t.comm.fill(d, s, next); err != nil {
				return err
			}
			d.AddWrite(r.address(&r.flags.filled[i%2].value), 1)
		}
		if previous != nil {
			served := r.address(&r.flags.served[(i-1)%2].value)
			d.AddWait(served, 1)
			d.AddWrite(served, 0)
		}
		err = d.Flush(s)
		if err == nil && previous != nil {
			err = t.comm.drain(d, s, previous)
		}
		previous = next
	}
	if err != nil {
		return err
	}
	d.AddWrite(r.address(&r.flags.ended.value), 1)
	if err := d.Flush(s); err != nil {
		return err
	}
	if err := d.Guard(s, hold, r.address(&r.flags.succeeded), uint32(t.record.Seq)); err != nil {
		return err
	}
	return d.Record(s, r.tail, false)
}

func (t *transfer) run(before *transfer) {
	defer t.end()
	defer func() {
		if value := recover(); value != nil {
			t.err = fault.Panicked(value)
		}
	}()
	if before != nil {
		_ = before.wait(context.Background())
	}
	if t.enqueued {
		t.err = t.serve()
	} else {
		t.err = t.drive()
	}
}

// serve runs the parts whose copies are enqueued. It makes no driver call, since a stream waits for it.
func (t *transfer) serve() error {
	flags := t.comm.relay.flags
	lowered := func(flag *relayFlag) func() (bool, error) {
		return func() (bool, error) { return flag.value.Load() != 0 && flag.value.Swap(0) != 0, nil }
	}
	for i := range t.parts {
		if err := t.await(lowered(&flags.filled[i%2])); err != nil {
			return err
		}
		if err := t.carry(i); err != nil {
			return err
		}
		if i == t.parts-1 && !t.markSucceeded() {
			return t.comm.Err()
		}
		flags.served[i%2].value.Store(1)
	}
	return t.await(lowered(&flags.ended))
}

// markSucceeded lets the stream pass the call's guard. It fails after an abort, which ends the stream's waits: the stream may then
// have copied a part back before the host had served it.
func (t *transfer) markSucceeded() bool {
	c := t.comm
	c.Mu.Lock()
	defer c.Mu.Unlock()
	if c.Aborted() {
		return false
	}
	c.relay.flags.succeeded.Store(uint32(t.record.Seq))
	return true
}

// drive enqueues the copies itself, on the side stream.
func (t *transfer) drive() error {
	if err := t.await(t.reached); err != nil {
		return err
	}
	defer t.settle()
	if err := t.inSession(t.borrow); err != nil {
		return err
	}
	c, done := t.comm, 0
	fits := c.mayGoByRail(&t.Signature)
	if fits && t.Kind == call.AllToAll {
		if err := t.driveParts(0, 1); err != nil {
			return err
		}
		fits, done = t.allEven && t.parts > 1, 1
	}
	if fits && c.relay.yard.serves() == notSetUp {
		if err := t.openRails(); err != nil {
			return err
		}
	}
	if fits && c.mayGoByRail(&t.Signature) {
		t.takeRails(done * t.length)
		done = 0
	}
	return t.driveParts(done, t.parts)
}

func (t *transfer) driveParts(first, end int) error {
	c, d := t.comm, t.device
	fill := func(i int) error {
		if i == end {
			return nil
		}
		return t.inSession(func() error { // The event also follows the drain that last used the buffer.
			return cmp.Or(c.fill(d, d.Side, t.part(i)), d.Record(d.Side, t.event, false))
		})
	}
	err := fill(first)
	for i := first; i < end && err == nil; i++ {
		if err = t.await(t.reached); err == nil {
			err = fill(i + 1)
		}
		if err == nil {
			err = t.carry(i)
		}
		if err == nil {
			err = t.inSession(func() error { return c.drain(d, d.Side, t.part(i)) })
		}
	}
	return err
}

func (t *transfer) borrow() (err error) {
	if !call.PointToPoint(t.Kind) {
		return nil
	}
	each := scaleRoom + min(int(t.Count), t.length)*t.Type.Size()
	if t.borrowed, err = t.comm.relay.borrow(t.device, min(t.parts, 2)*each); err == nil {
		t.buffers = [2]device.Pinned{t.borrowed.Cut(0, each), t.borrowed.Cut((min(t.parts, 2)-1)*each, each)}
	}
	return err
}

// settle waits out the copies on the side stream, after a failure too: the caller may then free its buffers.
func (t *transfer) settle() {
	err := t.inSession(func() error { return t.device.Record(t.device.Side, t.event, false) })
	for backoff, start, done := poll.New(context.Background()), clock.Now(), false; err == nil; _ = backoff.Wait() {
		done, err = t.reached()
		if done || t.comm.Aborted() && clock.Since(start) > kernels.Longest {
			break
		}
	}
	if err != nil {
		t.comm.Fail(err)
	}
}

func (t *transfer) inSession(f func() error) error { return t.device.Do(true, f) }

func (t *transfer) reached() (done bool, err error) {
	err = t.inSession(func() (err error) {
		done, err = t.device.Reached(t.event)
		return err
	})
	return done, err
}

// await polls the GPU, until the communicator fails.
func (t *transfer) await(done func() (bool, error)) error {
	for backoff := poll.New(context.Background()); ; _ = backoff.Wait() {
		if err := t.comm.Err(); err != nil {
			return err
		}
		if ok, err := done(); ok || err != nil {
			return err
		}
	}
}

func (t *transfer) end() {
	c, d := t.comm, t.device
	t.course.End(t.err)
	if t.err != nil {
		c.Fail(t.err)
	}
	if !t.enqueued {
		_ = t.inSession(func() error { // it fails only as the process exits
			d.BackgroundCalls--
			if t.borrowed.Memory != nil && t.err == nil {
				c.relay.giveBack(t.borrowed)
			}
			return d.DestroyEvent(t.event)
		})
	}
	c.Mu.Lock()
	delete(c.relay.transfers, t.id)
	if c.relay.latest[t.sequence()] == t {
		delete(c.relay.latest, t.sequence())
	}
	c.Mu.Unlock()
	c.RemoveUser()
	t.busy.Store(false)
	t.ended.Signal()
}

func (t *transfer) wait(ctx context.Context) error {
	for t.busy.Load() {
		if err := t.ended.Await(ctx, &t.busy); err != nil {
			return err
		}
	}
	return t.err
}
