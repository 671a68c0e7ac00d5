package host

import (
	"unsafe"

	"goccl/core/internal/plan"
	"goccl/internal/cpu"
	"goccl/transport"
)

// Flow control. A sender spends credit on each frame, and the receiver returns it once it has consumed the frame. That bounds
// the memory of frames that arrive before their call. Each lane has an account of its own, and messages have another, so that
// none can stop the others. A frame costs its bytes times a weight, which sets how many tiles fit an account.
const (
	messageAccount = plan.Lanes
	accounts       = plan.Lanes + 1

	creditWindow = 1 << 30 // an account's size; credit returns in batches of a quarter of it
	windowTiles  = 8
	frameCost    = 64 // bytes charged on top of the payload, so that empty frames are bounded too
)

// weight is the credit that one byte costs.
type weight int

// weightOf returns the weight at which an account has room for twice depth tiles, and for at least windowTiles.
func weightOf(tileBytes, depth int) weight {
	return weight(creditWindow / (max(windowTiles, 2*depth) * (tileBytes + frameCost)))
}

func (w weight) cost(bytes int) int { return int(w) * (bytes + frameCost) }

// channel is one communicator's traffic with one rank.
type channel struct {
	comm         *Comm
	port         *port // nil until the communicator is connected
	rank         int
	id, remoteID uint32 // the channel's id in this engine, and in the peer's

	spent        [accounts]int32    // credit that this end has spent, and has not got back
	consumed     [accounts]int32    // credit of frames consumed here, which the peer has not got back
	creditQueued bool               // it is in engine.creditToReturn
	lastSent     uint64             // the port's number for the latest frame that this channel sent for a call
	lender       transport.ZeroCopy // the link, once it has been lent memory

	tiles                    [plan.Lanes]fifo[arrival] // frames of collectives that have arrived, by lane and in order
	tilesSent, tilesReceived uint64
	messageState
	oneSidedState
}

// accept takes a frame that has arrived for this channel.
func (ch *channel) accept(a *arrival) {
	switch h := a.header(); {
	case h.frame < frameTile+plan.Lanes:
		ch.tiles[h.frame-frameTile].push(a)
		ch.tilesReceived++
	case h.frame == frameCredit && uint32(h.root) < accounts:
		ch.spent[h.root] -= int32(h.count)
		ch.comm.engine.discard(a)
	case h.frame == frameRaw:
		ch.takeRaw(a)
	case h.frame == framePut:
		ch.applyPut(a)
	default:
		ch.acceptMessage(a)
	}
}

// nextTile returns the lane's next tile without removing it, or nil if none has arrived. It polls a shared-memory link several
// times, because that is cheaper than another pass of the engine.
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

// hasCredit reports whether the account covers a cost. If it does not at first, it polls the link for returned credit.
func (ch *channel) hasCredit(account, cost int) bool {
	for int(ch.spent[account])+cost > creditWindow {
		if !ch.comm.engine.poll(ch.port) {
			return false
		}
	}
	return true
}

func (ch *channel) send(h *header, slot transport.Slot, n int) {
	h.channel = ch.remoteID
	ch.port.link.Send(h.wire(), slot, n)
	if ch.port.remote != nil {
		ch.sentRemotely(h)
	}
}

// sendFrom sends, on a remote link, data that has not been copied into the slot.
func (ch *channel) sendFrom(h *header, slot transport.Slot, from unsafe.Pointer, n int) {
	h.channel = ch.remoteID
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

// consume frees a frame that was sent against an account, and counts its credit for return.
func (ch *channel) consume(account int, w weight, a *arrival) {
	cost := w.cost(a.Len)
	ch.comm.engine.discard(a)
	ch.addConsumed(account, cost)
}

// addConsumed counts credit for return, and returns it once there is a batch.
func (ch *channel) addConsumed(account, cost int) {
	ch.consumed[account] += int32(cost)
	if ch.consumed[account] >= creditWindow/4 {
		ch.returnCreditOrQueue()
	}
}

// returnCreditOrQueue leaves the credit to a later sweep if the link is full.
func (ch *channel) returnCreditOrQueue() {
	returned := ch.returnCredit()
	if !returned && !ch.creditQueued {
		ch.creditQueued = true
		ch.comm.engine.creditToReturn = append(ch.comm.engine.creditToReturn, ch)
	}
}

// returnCredit sends every batch that is due, and reports whether the link had room for them all.
func (ch *channel) returnCredit() bool {
	for account, consumed := range ch.consumed {
		if consumed < creditWindow/4 {
			continue
		}
		if !ch.signal(header{frame: frameCredit, root: int32(account), count: int64(consumed)}) {
			return false
		}
		ch.consumed[account] = 0
	}
	return true
}
