package host

import (
	"goccl/internal/cpu"
	"goccl/transport"
)

// Credit bounds what a rank can be sent before it asks. Collectives and messages have an account each, so that
// messages nobody has asked for cannot stop a collective.
const (
	collectiveAccount = iota
	messageAccount
	accounts

	windowTiles = 8  // an account's size; all but the unrepaid quarter is always available, which covers plan.Depth
	frameCost   = 64 // charged on top of the payload, so that empty frames are bounded too
)

// channel is one communicator's traffic with one rank.
type channel struct {
	comm       *Comm
	port       *port // nil until the communicator is connected
	rank       int
	id, remote uint32 // its name here, and at the other end

	credit [accounts]int // bytes that this end may still send
	owed   [accounts]int // bytes consumed here and not yet given back

	tiles fifo[arrival] // of collectives, in order
	mailbox
}

func (ch *channel) accept(a *arrival) {
	switch h := a.header(); h.frame {
	case frameTile:
		ch.tiles.push(a)
	case frameCredit:
		ch.credit[h.root] += int(h.count)
		ch.comm.engine.discard(a)
	default:
		ch.acceptMessage(a)
	}
}

// nextTile returns nil if none has arrived. It looks several times: that takes less than the way back here.
func (ch *channel) nextTile() *arrival {
	for misses := 0; ch.tiles.len() == 0 && misses < 8 && !ch.comm.ended; {
		if !ch.comm.engine.poll(ch.port) {
			misses++
			cpu.Pause()
		}
	}
	return ch.tiles.first()
}

// affords reports whether n bytes may be sent on the account.
func (ch *channel) affords(account, n int) bool {
	for ch.credit[account] < n+frameCost {
		if !ch.comm.engine.poll(ch.port) {
			return false
		}
	}
	return true
}

func (ch *channel) send(h *header, slot transport.Slot, n int) {
	h.channel = ch.remote
	ch.port.link.Send(h.wire(), slot, n)
}

// signal sends a frame with no payload, if there is room.
func (ch *channel) signal(h header) bool {
	slot, ok := ch.port.link.Reserve(0)
	if ok {
		ch.send(&h, slot, 0)
	}
	return ok
}

// consume is done with an arrival that was sent on the account.
func (ch *channel) consume(account int, a *arrival) {
	ch.owed[account] += a.Len + frameCost
	ch.comm.engine.discard(a)
	if ch.owed[account] >= ch.comm.window/4 {
		ch.repay()
	}
}

// repay returns credit in batches. If the link is full, a later sweep tries again.
func (ch *channel) repay() {
	for account, owed := range ch.owed {
		if owed >= ch.comm.window/4 &&
			ch.signal(header{frame: frameCredit, root: int32(account), count: int64(owed)}) {
			ch.owed[account] = 0
		}
	}
}
