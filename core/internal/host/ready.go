package host

// On a long link, a large receive tells its sender that it is ready. The sender then lets the body follow its offer at once, without
// waiting a round trip for the grant.
//
// The frame says which message the receive will match: of those with its tag that had not arrived when it was posted, the one after as
// many as earlier receives will take. It is only a hint, which either end may leave out. The offer is still matched and granted as usual.

import "slices"

// mostReady bounds the receives that are announced, and the sent messages that are remembered.
const mostReady = 64

// readiness is a sender's side of this.
type readiness struct {
	recent  [mostReady]sentMessage // by their numbers
	waiting []readyReceive         // for messages that have yet to be sent
}

type sentMessage struct {
	number uint64 // the channel's count of messages and puts, with this one
	tag    int32
	offer  uint32
}

type readyReceive struct {
	tag    int32
	passes uint32 // the messages with that tag that come before its own
}

// sayReady must precede the receive's entry among the posted ones.
func (ch *channel) sayReady(t *Task) {
	c, earlier := ch.comm, &ch.unmatched[posted]
	if !c.long || ch.port.remote == nil || t.bytes() <= eagerLimit || c.wildcard.len() > 0 || earlier.len() >= mostReady {
		return
	}
	var passes uint32
	for other := range earlier.all {
		if other.Tag == t.Tag {
			passes++
		}
	}
	ch.signal(header{frame: frameReady, root: t.Tag, seq: passes, count: int64(ch.matched) + int64(ch.unexpected.len())})
}

func (ch *channel) acceptReady(h *header) {
	arrived, ready := uint64(h.count), readyReceive{h.root, h.seq}
	ch.expectReadiness()
	if ch.sent-arrived > mostReady {
		return
	}
	for number := arrived + 1; number <= ch.sent; number++ {
		switch m := ch.readiness.recent[number%mostReady]; {
		case m.number != number || m.tag != ready.tag: // The first is a put.
		case ready.passes > 0:
			ready.passes--
		default:
			ch.grant(m.offer)
			return
		}
	}
	ch.readiness.waiting = append(ch.readiness.waiting, ready)
}

// noteSent follows a message's first frame. It reports whether the message's receive has said that it is ready.
func (ch *channel) noteSent(t *Task) (ready bool) {
	ch.sent++
	r := ch.readiness
	if r == nil {
		return false
	}
	r.recent[ch.sent%mostReady] = sentMessage{ch.sent, t.Tag, t.offer}
	r.waiting = slices.DeleteFunc(r.waiting, func(w readyReceive) bool {
		matches := w.tag == t.Tag && w.passes == 0
		ready = ready || matches
		return matches
	})
	for i := range r.waiting {
		if r.waiting[i].tag == t.Tag {
			r.waiting[i].passes--
		}
	}
	return ready
}

// expectReadiness must precede the channel's first send.
func (ch *channel) expectReadiness() {
	if ch.readiness == nil {
		ch.readiness = new(readiness)
	}
}

// bodyOf finds the receive whose body is arriving, and its stage. That is the first that was granted, unless the sender has not waited.
func (ch *channel) bodyOf(offer uint32) (stage, index int) {
	for _, stage := range [...]int{filling, granting} {
		if index := slices.IndexFunc(ch.stages[stage].all(), func(t *Task) bool { return t.offer == offer }); index >= 0 {
			return stage, index
		}
	}
	return 0, -1
}
