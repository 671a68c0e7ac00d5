package host

import (
	"unsafe"

	"goccl/core/internal/plan"
	"goccl/internal/cpu"
	"goccl/transport"
)

// Credit bounds what a rank can be sent before it asks. Each lane has an account, and messages have another, so that
// neither can stop the other. A frame's cost is its bytes times a weight, which sets how many tiles fill an account.
const (
	messageAccount = plan.Lanes
	accounts       = plan.Lanes + 1

	window      = 1 << 30 // an account's size; all but the unrepaid quarter is always available
	windowTiles = 8
	frameCost   = 64 // bytes charged on top of the payload, so that empty frames are bounded too
)

// weight is the price of a byte, if an account must have room for depth tiles.
type weight int

func weightOf(tileBytes, depth int) weight {
	return weight(window / (max(windowTiles, 2*depth) * (tileBytes + frameCost)))
}

func (w weight) cost(bytes int) int { return int(w) * (bytes + frameCost) }

// channel is one communicator's traffic with one rank.
type channel struct {
	comm       *Comm
	port       *port // nil until the communicator is connected
	rank       int
	id, remote uint32 // its name here, and at the other end

	spent    [accounts]int32 // by this end, and not yet given back
	owed     [accounts]int32 // consumed here and not yet given back
	inDebt   bool            // in engine.debtors
	lastSent uint64          // the port's number for its latest frame of a call

	tiles                    [plan.Lanes]fifo[arrival] // of collectives, in order
	tilesSent, tilesReceived uint64
	mailbox
	target
}

func (ch *channel) accept(a *arrival) {
	switch h := a.header(); {
	case h.frame < frameTile+plan.Lanes:
		ch.tiles[h.frame-frameTile].push(a)
		ch.tilesReceived++
	case h.frame == frameCredit && uint32(h.root) < accounts:
		ch.spent[h.root] -= int32(h.count)
		ch.comm.engine.discard(a)
	case h.frame == framePut:
		ch.land(a)
	default:
		ch.acceptMessage(a)
	}
}

// nextTile returns nil if none has arrived. In shared memory it looks several times: that takes less than the way back
// here.
func (ch *channel) nextTile(lane int) *arrival {
	tiles := &ch.tiles[lane]
	for misses := 0; tiles.len() == 0 && misses < 8 && !ch.comm.ended; {
		if !ch.comm.engine.poll(ch.port) {
			if ch.port.remote != nil {
				break
			}
			misses++
			cpu.Pause()
		}
	}
	return tiles.first()
}

// affords reports whether the account covers a cost.
func (ch *channel) affords(account, cost int) bool {
	for int(ch.spent[account])+cost > window {
		if !ch.comm.engine.poll(ch.port) {
			return false
		}
	}
	return true
}

func (ch *channel) send(h *header, slot transport.Slot, n int) {
	h.channel = ch.remote
	ch.port.link.Send(h.wire(), slot, n)
	if ch.port.remote != nil {
		ch.sentRemotely(h)
	}
}

// sendFrom is send, on a remote link, of data that is not in the slot.
func (ch *channel) sendFrom(h *header, slot transport.Slot, from unsafe.Pointer, n int) {
	h.channel = ch.remote
	ch.port.remote.SendFrom(h.wire(), slot, from, n)
	ch.sentRemotely(h)
}

func (ch *channel) sentRemotely(h *header) {
	ch.comm.engine.sentOn(ch.port)
	if h.frame != frameCredit {
		ch.lastSent = ch.port.sent
	}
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
func (ch *channel) consume(account int, w weight, a *arrival) {
	cost := w.cost(a.Len)
	ch.comm.engine.discard(a)
	ch.owe(account, cost)
}

// owe returns credit in batches. If the link is full, a later sweep tries again.
func (ch *channel) owe(account, cost int) {
	ch.owed[account] += int32(cost)
	if ch.owed[account] >= window/4 {
		ch.repayOrRemember()
	}
}

func (ch *channel) repayOrRemember() {
	repaid := ch.repay()
	if !repaid && !ch.inDebt {
		ch.inDebt = true
		ch.comm.engine.debtors = append(ch.comm.engine.debtors, ch)
	}
}

// repay reports whether the link had room for every batch that is due.
func (ch *channel) repay() bool {
	for account, owed := range ch.owed {
		if owed < window/4 {
			continue
		}
		if !ch.signal(header{frame: frameCredit, root: int32(account), count: int64(owed)}) {
			return false
		}
		ch.owed[account] = 0
	}
	return true
}
