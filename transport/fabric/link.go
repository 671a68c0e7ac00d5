package fabric

import (
	"cmp"
	"slices"
	"time"
	"unsafe"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/transport"
)

const (
	// window bounds the cost of the frames that the peer's user has yet to receive. It covers 2 MiB.
	window       = 128
	mostInFlight = 8 // the most sends of one link that the provider has at once
	mostQueued   = 4 // the most that wait behind those
)

// cost is how much of the window a frame takes.
func cost(length uint32) uint32 { return 1 + length/(16<<10) }

// link implements transport.Remote. The network's lock guards it.
type link struct {
	network  *Network
	peer     endpointID
	name     []byte // the provider's name for the peer
	address  uint64 // the peer's index in the address vector, once it is inserted
	inserted bool
	users    int
	secrets  []handshake.Name
	listed   bool // in network.stuck

	issued  token // what the peer's frames must carry; zero until its hello has come
	held    token // what this end's frames must carry; zero until the reply has come
	hellos  int
	helloAt time.Time

	probed, echoed bool // RoundTrip has sent its probe; the probe has come back

	closing closing

	controlQueue, queue []transport.Slot // control frames and data frames that are yet to be posted
	numbered            uint32           // counts the data frames given to Send
	unfinished          []uint32         // the numbers of those that the provider has
	inFlight            int
	spent               uint32     // the cost of all data frames that were posted
	confirmed           uint32     // how much of that the peer has acknowledged
	movedAt             clock.Time // when a send last completed, or began after a pause
	largeLeftAt         clock.Time // when a frame that the receiver has to read last completed
	lastErr             error      // the provider's latest refusal, which may not last
	failure             error      // why nothing more can be sent

	inbox      map[uint32]transport.Slot // data frames that have arrived, by number
	received   uint32
	taken      uint32 // the cost of all frames that the user has received
	acked      uint32 // how much of that the peer has been told of
	receivedAt clock.Time
	lost       error // why a frame from the peer will never be received
}

func (l *link) lock() (unlock func()) {
	l.network.mu.Lock()
	return l.network.mu.Unlock
}

// poll makes progress on the user's thread. It rings the doorbell if anything completed, because other users may be asleep.
func (l *link) poll() {
	n := l.network
	n.polled = true
	if n.progress() {
		n.doorbell.Ring()
	}
}

func (l *link) Reserve(size int) (transport.Slot, bool) {
	n := l.network
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(l.queue) >= mostQueued {
		l.poll()
		if len(l.queue) >= mostQueued {
			return transport.Slot{}, false
		}
	}
	if slot, ok := n.slab.take(size, reservedBuffers); ok {
		return slot, true
	}
	return transport.NewHeapSlot(size), true
}

func (l *link) Send(h transport.Header, slot transport.Slot, size int) {
	l.network.mu.Lock()
	defer l.network.mu.Unlock()
	if l.inFlight == 0 && len(l.queue) == 0 {
		l.movedAt = clock.Now()
	}
	*prefixOf(slot) = prefix{header: h, kind: frameData, length: uint32(size), number: l.numbered}
	l.queue = append(l.queue, slot)
	l.numbered++
	l.pumpAndWake()
}

func (l *link) SendFrom(h transport.Header, slot transport.Slot, from unsafe.Pointer, size int) {
	copy(unsafe.Slice((*byte)(slot.Addr), size), unsafe.Slice((*byte)(from), size))
	l.Send(h, slot, size)
}

// Flush has only to poll: frames are posted as they are sent.
func (l *link) Flush() {
	l.network.mu.Lock()
	defer l.network.mu.Unlock()
	if l.inFlight > 0 || len(l.queue) > 0 {
		l.poll()
	}
}

// pumpAndWake is pump for the link's user, who may not call again. If frames are left over, it wakes the background goroutine
// to post them.
func (l *link) pumpAndWake() {
	wasStuck := len(l.network.stuck) > 0
	l.pump()
	if l.listed && !wasStuck {
		l.network.wake()
	}
}

// pump posts as many queued frames as it can. A link that waits for a completion or an acknowledgement is pumped again when
// that comes. One that waits for anything else is listed in network.stuck.
func (l *link) pump() {
	if l.failure != nil {
		return
	}
	if l.closing.begun {
		l.postFIN()
		return
	}
	stuck := len(l.queue) > 0 && l.held == token{} && l.users > 0
	if stuck {
		l.requestToken()
	}
	for len(l.controlQueue) > 0 && l.inFlight < mostInFlight {
		if !l.post(l.controlQueue[0], sendOp{link: l, kind: prefixOf(l.controlQueue[0]).kind}) {
			stuck = true
			break
		}
		l.controlQueue = slices.Delete(l.controlQueue, 0, 1)
	}
	for !stuck && len(l.queue) > 0 && l.inFlight < mostInFlight && l.held != (token{}) {
		p := prefixOf(l.queue[0])
		number, price := p.number, cost(p.length)
		if l.spent-l.confirmed+price > window {
			break
		}
		p.token, p.taken = l.held, l.taken
		stuck = !l.post(l.queue[0], sendOp{l, frameData, number, p.length > largeFrame})
		if !stuck {
			if len(l.unfinished) == 0 {
				l.movedAt = clock.Now()
			}
			l.queue = slices.Delete(l.queue, 0, 1)
			l.unfinished = append(l.unfinished, number)
			l.spent += price
			l.acked = l.taken
		}
	}
	if stuck && !l.listed {
		l.listed = true
		l.network.stuck = append(l.network.stuck, l)
	}
}

func (l *link) completed(f sendOp, err error) {
	l.inFlight--
	if err != nil {
		l.refused(f, err)
	} else if f.kind == frameData {
		i := slices.Index(l.unfinished, f.number)
		l.unfinished = slices.Delete(l.unfinished, i, i+1)
		l.movedAt = clock.Now()
		if f.large {
			l.largeLeftAt = l.movedAt
		}
	}
	l.pump()
}

// refused ends the link if data is lost, or an acknowledgement, without which the peer would stop sending. A FIN ends it
// anyway. A hello will be tried again, and a round trip has a time limit.
func (l *link) refused(f sendOp, err error) {
	l.lastErr = err
	if f.kind == frameData || f.kind == frameAck || f.kind == frameFIN {
		l.failure = err
	}
}

// confirm takes in the peer's acknowledgement, which frees room in the window.
func (l *link) confirm(taken uint32) {
	if int32(taken-l.confirmed) > 0 {
		l.confirmed, l.movedAt = taken, clock.Now()
		l.pump()
	}
}

func (l *link) addToInbox(slot transport.Slot) {
	if l.inbox == nil {
		l.inbox = map[uint32]transport.Slot{}
	}
	number := prefixOf(slot).number
	l.network.slab.free(l.inbox[number]) // only a peer at fault repeats a number
	l.inbox[number], l.receivedAt = slot, clock.Now()
}

func (l *link) Receive(f *transport.Frame) bool {
	n := l.network
	n.mu.Lock()
	defer n.mu.Unlock()
	slot, ok := l.inbox[l.received]
	if !ok {
		l.poll()
		slot, ok = l.inbox[l.received]
		if !ok {
			return false
		}
	}
	delete(l.inbox, l.received)
	p := prefixOf(slot)
	l.received++
	l.taken += cost(p.length)
	f.Header, f.Len, f.Slot = p.header, int(p.length), slot
	if f.Len <= transport.InlineSize {
		copy(f.Inline[:], frameBytes(slot)[prefixSize:])
		n.slab.free(slot)
		f.Slot = transport.Slot{}
	}
	if l.taken-l.acked >= window/4 {
		ack := transport.NewHeapSlot(0)
		*prefixOf(ack) = prefix{token: l.issued, kind: frameAck, taken: l.taken}
		l.controlQueue = append(l.controlQueue, ack)
		l.acked = l.taken
		l.pumpAndWake()
	}
	return true
}

func (l *link) Release(slot transport.Slot) {
	l.network.mu.Lock()
	defer l.network.mu.Unlock()
	l.network.slab.free(slot)
}

func (l *link) Pending() int {
	l.network.mu.Lock()
	defer l.network.mu.Unlock()
	return l.pending()
}

func (l *link) pending() int {
	pending := uint32(len(l.queue))
	if len(l.unfinished) > 0 {
		pending = l.numbered - l.unfinished[0]
	}
	if l.closing.arrived {
		pending = min(pending, l.numbered-l.closing.delivered)
	}
	return int(pending)
}

func (l *link) Err() error {
	defer l.lock()()
	n := l.network
	// Frames that wait for an acknowledgement wait for the peer's user, who may take any time.
	owed := len(l.unfinished) > 0 || l.listed
	if err := cmp.Or(l.lost, l.failure, n.broken); err != nil {
		return errors.Wrapf(err, "%v", n)
	}
	if l.closing.arrived && l.pending() > 0 {
		return errors.Errorf("%v: it has closed its endpoint", n)
	}
	if timeout := n.options.Timeout; owed && timeout > 0 && clock.Since(l.movedAt) > timeout {
		return errors.Errorf("%v: %v; NCCL_NET=Socket uses TCP instead", n, l.noAnswer(timeout))
	}
	return nil
}

func (l *link) noAnswer(waited time.Duration) error {
	return errors.Errorf("no answer for %v (%v)", waited, cmp.Or(l.lastErr, errors.New("the provider gives no reason")))
}

// Inbound guesses from the time of the last arrival, since there is no stream whose end would tell. A frame counts as sent
// only once this endpoint has it, so few are late: see transport.ArrivesWithin.
func (l *link) Inbound() bool {
	const lateBy = 100 * time.Millisecond
	defer l.lock()()
	return clock.Since(l.receivedAt) < lateBy || l.awaitsFIN()
}

// Dead is always false, because the provider does not say when a peer's process ends.
func (l *link) Dead() bool { return false }

// Close keeps a link that has been used for as long as the network, so that its two ends never disagree about numbers.
func (l *link) Close() {
	defer l.lock()()
	n := l.network
	l.users--
	if l.users > 0 {
		return
	}
	evict := func(slot transport.Slot) transport.Slot {
		defer n.slab.free(slot)
		return copyFrame(slot, transport.NewHeapSlot(int(prefixOf(slot).length)))
	}
	for i, slot := range l.queue {
		l.queue[i] = evict(slot)
	}
	for number, slot := range l.inbox {
		l.inbox[number] = evict(slot)
	}
	if l.issued == (token{}) && l.held == (token{}) {
		l.controlQueue, l.queue = nil, nil
		delete(n.links, l.peer)
	}
}
