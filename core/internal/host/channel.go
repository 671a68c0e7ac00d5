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
	messageAccount = plan.MostLanes // the others are numbered as the lanes are

	creditWindow = 1 << 30 // an account's size; credit returns in batches of a quarter of it
	windowTiles  = 8
	frameCost    = 64 // bytes charged on top of the payload, so that empty frames are bounded too

	// A long link has many lanes, each with a smaller window. A collective uses only so many that their windows stay within mostEarlyBytes.
	longWindowTiles, mostEarlyBytes = 4, 64 << 20
)

// weight is the credit that one byte costs.
type weight int

// weightOf returns the weight at which an account has room for so many tiles.
func weightOf(tileBytes, tiles int) weight {
	return weight(creditWindow / (tiles * (tileBytes + frameCost)))
}

func (w weight) cost(bytes int) int { return int(w) * (bytes + frameCost) }

type account struct {
	spent    int32 // credit that this end has spent, and has not got back
	consumed int32 // credit of frames consumed here, which the peer has not got back
}

// channelLane is a channel's part in one lane.
type channelLane struct {
	account
	tiles fifo[arrival] // frames of collectives that have arrived, in order
}

// channel is one communicator's traffic with one rank.
type channel struct {
	comm         *Comm
	port         *port // nil until the communicator is connected
	rank         int
	id, remoteID uint32 // the channel's id in this engine, and in the peer's

	messages     account
	creditQueued bool               // it is in engine.creditToReturn
	lastSent     uint64             // the port's number for the latest frame that this channel sent for a call
	lender       transport.ZeroCopy // the link, once it has been lent memory

	lanes                    []channelLane           // as many as have been needed
	firstLanes               [plan.Lanes]channelLane // backs lanes, but on a long link
	tilesSent, tilesReceived uint64
	messageState
	oneSidedState
	referenceState
	oneWay slotWriter
}

// needLanes makes sure that there are so many.
func (ch *channel) needLanes(count int) {
	if count > len(ch.lanes) {
		ch.lanes = append(ch.lanes, make([]channelLane, count-len(ch.lanes))...)
	}
}

func (ch *channel) account(number int) *account {
	if number == messageAccount {
		return &ch.messages
	}
	return &ch.lanes[number].account
}

// accept takes a frame that has arrived for this channel.
func (ch *channel) accept(a *arrival) {
	switch h := a.header(); {
	case h.frame < frameTile+plan.MostLanes:
		ch.needLanes(int(h.frame-frameTile) + 1)
		ch.lanes[h.frame-frameTile].tiles.push(a)
		ch.tilesReceived++
	case h.frame == frameCredit && (h.root == messageAccount || uint32(h.root) < uint32(len(ch.lanes))):
		ch.account(int(h.root)).spent -= int32(h.count)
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
	if ch.tileRecalled {
		return nil
	}
	tiles := &ch.lanes[lane].tiles
	for misses := 0; tiles.len() == 0 && misses < 8 && !ch.comm.ended; {
		if !ch.comm.engine.pollForLane(ch.port) {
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
	for int(ch.account(account).spent)+cost > creditWindow {
		if !ch.comm.engine.pollForLane(ch.port) {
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
	a := ch.account(account)
	a.consumed += int32(cost)
	if a.consumed >= creditWindow/4 {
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
	for number := range ch.lanes {
		if !ch.returnCreditOf(number) {
			return false
		}
	}
	return ch.returnCreditOf(messageAccount)
}

func (ch *channel) returnCreditOf(number int) bool {
	a := ch.account(number)
	if a.consumed >= creditWindow/4 && ch.signal(header{frame: frameCredit, root: int32(number), count: int64(a.consumed)}) {
		a.consumed = 0
	}
	return a.consumed < creditWindow/4
}

// hasLeft flushes a remote port, and reports whether its frames up to the given number would arrive even if this process ended now.
func (ch *channel) hasLeft(frame uint64) bool {
	p := ch.port
	p.remote.Flush()
	return p.sent-frame >= uint64(p.remote.Pending()) || ch.isExcused()
}

// isExcused reports whether frames are pending for a rank that is done. Their acknowledgement may have been lost, and nobody is left to
// repeat it, so no call waits for them. That does not go for a link that may still be reading the caller's memory.
func (ch *channel) isExcused() bool {
	if ch.port == nil || ch.port.remote == nil || ch.comm.IsDone == nil {
		return false
	}
	_, borrows := ch.port.remote.(transport.ZeroCopy)
	return !borrows && ch.port.remote.Pending() > 0 && ch.comm.IsDone(ch.rank)
}
