package host

import (
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// Sends and receives use MPI's two protocols. A message of up to eagerLimit bytes is eager: it goes at once, if there is
// credit. Any other uses a rendezvous: the sender sends an offer, and the body follows the receiver's grant (but see ready.go). So a large
// message is always copied straight to its place, in whatever order the tags are asked for.
const eagerLimit = 8 << 10

// bodyBytes is the most payload in one frame of a body. With its headers, that fills two of the kernel's 64 KiB segments.
const bodyBytes = transport.SlotSize - transport.SlotSize/128

// The stages in which a channel's tasks are served in order.
const (
	unsent    = iota // a send that has sent nothing yet
	streaming        // a send that has been granted, and is sending its body
	flushing         // a send or a put whose last frame is still in this process, or whose references have not all been returned
	granting         // a receive that has matched an offer, and has yet to send the grant
	filling          // a receive that is taking in its body
	putting          // a put or a signal that has frames to send
	stages
)

// The stages in which a task waits for its peer's call, which may come in any order.
const (
	offered  = iota // a send
	posted          // a receive
	awaiting        // a wait for signals
	unmatchedStages
)

// messageState is the sends and receives of one channel. A send that is not eager goes through the stages unsent, offered,
// streaming and flushing. Its receive goes through posted, granting and filling.
type messageState struct {
	stages     [stages]fifo[Task]
	unmatched  [unmatchedStages]taskQueue
	unexpected matchQueue[arrival, *arrival] // messages and offers that have arrived before their receive
	readiness  *readiness                    // nil until it is needed
	cancelled  bool                          // some receive has been, so a body may come for none
	listed     bool                          // it is in comm.busy

	sent    uint64 // messages and puts that this end has sent
	matched uint64 // messages from the peer that have matched a receive, and puts that have reached their window
}

func (ch *channel) enter(stage int, t *Task) {
	ch.stages[stage].push(t)
	ch.list()
}

func (ch *channel) awaitMatch(stage int, t *Task) {
	ch.unmatched[stage].push(t)
	ch.list()
}

func (ch *channel) list() {
	if !ch.listed {
		ch.listed = true
		ch.comm.busy = append(ch.comm.busy, ch)
	}
}

func (ch *channel) idle() bool {
	for stage := range ch.unmatched {
		if ch.unmatched[stage].len() > 0 {
			return false
		}
	}
	for stage := range ch.stages {
		if ch.stages[stage].len() > 0 {
			return false
		}
	}
	return true
}

// queued counts the sends and puts that have not been sent yet.
func (ch *channel) queued() int { return ch.stages[unsent].len() + ch.stages[putting].len() }

func (c *Comm) postSend(t *Task) {
	t.offer = uint32(t.id)
	ch := &c.channels[t.Root]
	if c.long {
		ch.expectReadiness()
	}
	ch.enter(unsent, t)
}

func (c *Comm) postReceive(t *Task) {
	if t.Root != call.AnyRank {
		if ch := &c.channels[t.Root]; !ch.matchUnexpected(t) {
			ch.sayReady(t)
			ch.awaitMatch(posted, t)
		}
		return
	}
	for range c.Size { // in turns, so that no sender starves
		ch := &c.channels[c.nextTurn]
		c.nextTurn = (c.nextTurn + 1) % c.Size
		if ch.matchUnexpected(t) {
			return
		}
	}
	c.wildcard.push(t)
}

// CancelReceives ends, with err, the unmatched receives and waits whose peer is chosen. The peer may be call.AnyRank.
func (c *Comm) CancelReceives(err error, chosen func(peer int) bool) {
	d := c.enterPassively()
	defer d.leave()
	d.receiveAll(c)
	c.markChanged()
	if chosen(call.AnyRank) {
		c.dropMatching(&c.wildcard, err)
	}
	for _, ch := range c.busy {
		if chosen(ch.rank) {
			ch.cancelled = true
			c.dropMatching(&ch.unmatched[posted], err)
			c.dropMatching(&ch.unmatched[awaiting], err)
		}
	}
}

// matchUnexpected matches a receive with a message that has arrived already, and reports whether there was one.
func (ch *channel) matchUnexpected(t *Task) bool {
	a := ch.unexpected.take(uint32(t.Tag))
	if a != nil {
		ch.match(t, a)
	}
	return a != nil
}

// receiverOf takes the earliest receive that wants the tag, or returns nil.
func (ch *channel) receiverOf(tag uint32) *Task {
	named, wildcard := &ch.unmatched[posted], &ch.comm.wildcard
	if wildcard.len() > 0 {
		fromAny, fromRank := wildcard.find(tag), named.find(tag)
		if fromAny != nil && (fromRank == nil || fromAny.id < fromRank.id) {
			return wildcard.take(tag)
		}
	}
	if named.len() == 0 {
		return nil
	}
	return named.take(tag)
}

// match joins a receive to an eager message, which finishes it, or to an offer, which it goes on to grant.
func (ch *channel) match(t *Task, a *arrival) {
	c, h := ch.comm, a.header()
	t.source = ch.rank
	if h.count != t.Count || h.typ != t.Type {
		theirs := call.Record{Signature: h.signature(c), Rank: ch.rank}
		c.engine.discard(a)
		ch.awaitMatch(posted, t) // fail finishes only the tasks that are in a queue
		c.fail(call.Mismatch(call.Record{Signature: t.Signature, Rank: c.Rank}, theirs))
		return
	}
	ch.matched++
	if h.frame == frameEager {
		reduce.Copy(t.Out.First.Addr, a.Payload(), t.bytes())
		ch.consume(messageAccount, c.weight, a)
		ch.traceFrame(t, t.bytes())
		c.finish(t, nil)
		return
	}
	t.offer = h.seq
	c.engine.discard(a)
	ch.enter(granting, t)
}

// acceptMessage takes a frame of a send or a receive.
func (ch *channel) acceptMessage(a *arrival) {
	c, h := ch.comm, a.header()
	if h.frame == frameEager || h.frame == frameOffer {
		if t := ch.receiverOf(a.Key()); t != nil {
			ch.match(t, a)
		} else {
			ch.unexpected.push(a)
		}
		return
	}
	defer c.engine.discard(a)
	switch h.frame {
	case frameReady:
		ch.acceptReady(h)
		return
	case frameGrant:
		if ch.grant(h.seq) || ch.readiness != nil { // or the body has not waited for it
			return
		}
	case frameBody:
		if ch.acceptBody(a) || ch.cancelled {
			return
		}
	default:
	}
	c.fail(fault.New(fault.Internal, "rank %d got a frame of kind %d from rank %d that belongs to no call",
		c.Rank, h.frame, ch.rank))
}

// grant lets a send's body go, and reports whether it was waiting for that.
func (ch *channel) grant(offer uint32) bool {
	t := ch.unmatched[offered].take(offer)
	if t != nil {
		ch.enter(streaming, t)
	}
	return t != nil
}

// acceptBody reports whether a receive expects the frame.
func (ch *channel) acceptBody(a *arrival) bool {
	stage, index := ch.bodyOf(a.header().seq)
	if index < 0 {
		return false
	}
	t, write := ch.stages[stage].all()[index], reduce.Copy
	if a.Len > t.bytes()-t.moved {
		return false
	}
	if t.bytes() >= reduce.BypassBytes {
		write = reduce.CopyToMemory
	}
	write(unsafe.Add(t.Out.First.Addr, t.moved), a.Payload(), a.Len)
	ch.bodyRecalled = !a.endReading() || ch.bodyRecalled
	if ch.bodyRecalled { // The receive waits until the monitor says what has become of the sender.
		return true
	}
	ch.traceFrame(t, a.Len)
	t.moved += a.Len
	if t.moved == t.bytes() {
		ch.comm.finish(ch.stages[stage].take(index), nil)
	}
	return true
}

func (c *Comm) advanceMessages() (moved bool) {
	for rank := 0; rank < c.Size && c.wildcard.len() > 0; rank++ {
		moved = c.engine.poll(c.channels[rank].port) || moved
	}
	for i := 0; i < len(c.busy); { // polling may add to the list
		ch := c.busy[i]
		moved = ch.advanceMessages() || moved
		ch.listed = !ch.idle()
		if ch.listed {
			i++
		} else {
			c.busy[i] = c.busy[len(c.busy)-1]
			c.busy = c.busy[:len(c.busy)-1]
		}
	}
	return moved || c.pollLongPuts()
}

// advanceMessages sends at most one tile of a body and takes in at most one frame, so that an exchange passes the same
// few slots back and forth.
func (ch *channel) advanceMessages() (moved bool) {
	for t := ch.stages[granting].first(); t != nil; t = ch.stages[granting].first() {
		if !ch.signal(header{frame: frameGrant, seq: t.offer}) {
			break
		}
		ch.enter(filling, ch.stages[granting].pop())
		moved = true
	}
	for ch.stages[unsent].len() > 0 && ch.sendFirstFrame() {
		moved = true
	}
	if t := ch.stages[streaming].first(); t != nil && ch.stream(t) {
		moved = true
	}
	for t := ch.stages[putting].first(); t != nil && ch.sendPut(t); t = ch.stages[putting].first() {
		moved = true
		if t.moved < t.bytes() {
			break
		}
		ch.finishSend(ch.stages[putting].pop())
	}
	for sends := &ch.stages[flushing]; sends.len() > 0 && ch.isFlushed(sends.first()); {
		ch.comm.finish(sends.pop(), nil)
		moved = true
	}
	if !ch.idle() {
		moved = ch.comm.engine.poll(ch.port) || moved
	}
	return moved
}

// sendFirstFrame sends the oldest unsent message, or its offer, and reports whether there was room.
func (ch *channel) sendFirstFrame() bool {
	t := ch.stages[unsent].first()
	switch eager := ch.maySendEagerly(t); {
	case eager && ch.sendEagerly(t):
		ch.finishSend(ch.stages[unsent].pop())
	case !eager && !ch.comm.ended && ch.signal(t.messageHeader(frameOffer)):
		ch.awaitMatch(offered, ch.stages[unsent].pop())
		if ch.noteSent(t) {
			ch.grant(t.offer)
		}
	default:
		return false
	}
	return true
}

func (t *Task) messageHeader(frame frameKind) header {
	return header{frame: frame, seq: t.offer, count: t.Count, root: t.Tag, kind: call.Send, typ: t.Type}
}

// maySendEagerly reports whether the message is small and has credit. It may poll the link, and a frame from there may end the
// communicator.
func (ch *channel) maySendEagerly(t *Task) bool {
	return t.bytes() <= eagerLimit && ch.hasCredit(messageAccount, ch.comm.weight.cost(t.bytes())) && !ch.comm.ended
}

func (ch *channel) sendEagerly(t *Task) bool {
	n, h := t.bytes(), t.messageHeader(frameEager)
	slot, ok := ch.port.link.Reserve(n)
	if ok {
		reduce.Copy(slot.Addr, t.In.First.Addr, n)
		ch.send(&h, slot, n)
		ch.noteSent(t)
		ch.messages.spent += int32(ch.comm.weight.cost(n))
		ch.traceFrame(t, n)
	}
	return ok
}

// finishSend is called after a send's last frame. On a remote link the send is done only once that frame has left, because the
// process may exit as soon as it is.
func (ch *channel) finishSend(t *Task) {
	switch {
	case ch.port.remote != nil:
		t.frame = ch.lastSent
	case len(ch.bodyReferences.slots) > 0 && t.Kind == call.Send && !t.small():
		t.frame = ch.bodyReferences.sent()
	default:
		ch.comm.finish(t, nil)
		return
	}
	ch.enter(flushing, t)
}

func (ch *channel) isFlushed(t *Task) bool {
	if ch.port.remote != nil {
		return ch.hasLeft(t.frame)
	}
	ch.bodyReferences.collect(ch.port.direct)
	return ch.bodyReferences.returned >= t.frame
}

// stream sends the next frame of a granted message, and reports whether there was room.
func (ch *channel) stream(t *Task) bool {
	n := ch.frameBytes(t)
	if ch.bodyReferences.collect(ch.port.direct) >= mostBodyReferences {
		return false
	}
	slot, ok := ch.referToBody(t, n)
	if ok {
		ch.bodyReferences.slots = append(ch.bodyReferences.slots, slot)
	} else {
		slot, ok = ch.port.link.Reserve(n)
	}
	if !ok {
		return false
	}
	ch.sendPart(&header{frame: frameBody, seq: t.offer}, slot, t, n)
	if t.moved == t.bytes() {
		ch.finishSend(ch.stages[streaming].pop())
	}
	return true
}

// frameBytes is how much of a task's input its next frame takes.
func (ch *channel) frameBytes(t *Task) int {
	if ch.port.remote == nil {
		return min(t.bytes()-t.moved, bodyBytes, ch.comm.tileBytes)
	}
	return min(t.bytes()-t.moved, bodyBytes)
}

// onlySends reports whether no message is expected from the peer.
func (ch *channel) onlySends() bool {
	return ch.stages[granting].len()+ch.stages[filling].len()+ch.unmatched[posted].len() == 0
}

func (ch *channel) sendPart(h *header, slot transport.Slot, t *Task, n int) {
	if from := unsafe.Add(t.In.First.Addr, t.moved); ch.port.remote != nil && n > transport.InlineSize {
		ch.sendFrom(h, slot, from, n)
	} else {
		switch {
		case slot.Addr == from:
		case ch.onlySends():
			ch.oneWay.write(slot.Addr, from, n)
		default:
			reduce.Copy(slot.Addr, from, n)
		}
		ch.send(h, slot, n)
	}
	ch.traceFrame(t, n)
	t.moved += n
}
