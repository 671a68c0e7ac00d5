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
	// window bounds the cost of frames that the peer's user has yet to receive. It covers 2 MiB.
	window     = 128
	mostFlying = 8 // sends of one link that the provider has
	mostQueued = 4 // beyond those
)

func cost(length uint32) uint32 { return 1 + length/(16<<10) }

// link implements transport.Remote. The network's lock guards it.
type link struct {
	network  *Network
	peer     endpointID
	name     []byte // the provider's, for the peer
	address  uint64
	inserted bool
	users    int
	secrets  []handshake.Name
	listed   bool // in network.stuck

	issued, held ticket // for the peer's frames, and for ours; zero until then
	hellos       int
	helloAt      time.Time

	probed, echoed bool // the two halves of a round trip

	signals, queue   []transport.Slot // yet to be posted
	numbered         uint32           // data frames that were sent
	unfinished       []uint32         // the numbers of those that the provider has
	flying           int
	spent, confirmed uint32
	movedAt          clock.Time // when a send last completed, or began after a pause
	trouble, failure error

	inbox       map[uint32]transport.Slot
	received    uint32
	taken, told uint32
	heardAt     clock.Time
	lost        error // why a frame from the peer will never be received
}

func (l *link) lock() (unlock func()) {
	l.network.mu.Lock()
	return l.network.mu.Unlock
}

// poll is progress by the link's user. It rings for the sake of other drivers, who may be asleep.
func (l *link) poll() {
	n := l.network
	n.polled = true
	if n.progress() {
		n.bell.Ring()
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
	if slot, ok := n.slab.take(size, keptBack); ok {
		return slot, true
	}
	return transport.NewHeapSlot(size), true
}

func (l *link) Send(h transport.Header, slot transport.Slot, size int) {
	l.network.mu.Lock()
	defer l.network.mu.Unlock()
	if l.flying == 0 && len(l.queue) == 0 {
		l.movedAt = clock.Now()
	}
	*prefixOf(slot) = prefix{header: h, kind: frameData, length: uint32(size), number: l.numbered}
	l.queue, l.numbered = append(l.queue, slot), l.numbered+1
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
	if l.flying > 0 || len(l.queue) > 0 {
		l.poll()
	}
}

// pumpAndWake is pump for the user, who may not come back: the background must then know of what is left.
func (l *link) pumpAndWake() {
	wasStuck := len(l.network.stuck) > 0
	l.pump()
	if l.listed && !wasStuck {
		l.network.wake()
	}
}

// pump posts what it can. A link that only waits for a completion or a receipt is pumped when that comes.
func (l *link) pump() {
	if l.failure != nil {
		return
	}
	stuck := len(l.queue) > 0 && l.held == ticket{} && l.users > 0
	if stuck {
		l.askForTicket()
	}
	for len(l.signals) > 0 && l.flying < mostFlying {
		if !l.post(l.signals[0], flight{link: l, kind: prefixOf(l.signals[0]).kind}) {
			stuck = true
			break
		}
		l.signals = slices.Delete(l.signals, 0, 1)
	}
	for !stuck && len(l.queue) > 0 && l.flying < mostFlying && l.held != (ticket{}) {
		p := prefixOf(l.queue[0])
		number, price := p.number, cost(p.length)
		if l.spent-l.confirmed+price > window {
			break
		}
		p.ticket, p.taken = l.held, l.taken
		stuck = !l.post(l.queue[0], flight{l, frameData, number})
		if !stuck {
			if len(l.unfinished) == 0 {
				l.movedAt = clock.Now()
			}
			l.queue, l.unfinished = slices.Delete(l.queue, 0, 1), append(l.unfinished, number)
			l.spent, l.told = l.spent+price, l.taken
		}
	}
	if stuck && !l.listed {
		l.listed, l.network.stuck = true, append(l.network.stuck, l)
	}
}

func (l *link) completed(f flight, err error) {
	l.flying--
	if err != nil {
		l.refused(f, err)
	} else if f.kind == frameData {
		i := slices.Index(l.unfinished, f.number)
		l.unfinished, l.movedAt = slices.Delete(l.unfinished, i, i+1), clock.Now()
	}
	l.pump()
}

// refused ends the link if data is lost, or a receipt, without which the peer would stop sending. A greeting will be tried
// again, and a round trip has a time limit.
func (l *link) refused(f flight, err error) {
	l.trouble = err
	if f.kind == frameData || f.kind == frameReceipt {
		l.failure = err
	}
}

func (l *link) confirm(taken uint32) {
	if int32(taken-l.confirmed) > 0 {
		l.confirmed, l.movedAt = taken, clock.Now()
		l.pump()
	}
}

func (l *link) file(slot transport.Slot) {
	if l.inbox == nil {
		l.inbox = map[uint32]transport.Slot{}
	}
	number := prefixOf(slot).number
	l.network.slab.free(l.inbox[number]) // only a peer at fault repeats a number
	l.inbox[number], l.heardAt = slot, clock.Now()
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
	l.received, l.taken = l.received+1, l.taken+cost(p.length)
	f.Header, f.Len, f.Slot = p.header, int(p.length), slot
	if f.Len <= transport.InlineSize {
		copy(f.Inline[:], whole(slot)[prefixSize:])
		n.slab.free(slot)
		f.Slot = transport.Slot{}
	}
	if l.taken-l.told >= window/4 {
		receipt := transport.NewHeapSlot(0)
		*prefixOf(receipt) = prefix{ticket: l.issued, kind: frameReceipt, taken: l.taken}
		l.signals, l.told = append(l.signals, receipt), l.taken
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
	if len(l.unfinished) > 0 {
		return int(l.numbered - l.unfinished[0])
	}
	return len(l.queue)
}

func (l *link) Err() error {
	defer l.lock()()
	n := l.network
	// Frames that wait for a receipt wait for the peer's user, who may take any time.
	owed := len(l.unfinished) > 0 || l.listed
	if err := cmp.Or(l.lost, l.failure, n.broken); err != nil {
		return errors.Wrapf(err, "%v", n)
	} else if owed && n.patience > 0 && clock.Since(l.movedAt) > n.patience {
		return errors.Errorf("%v: %v; NCCL_NET=Socket uses TCP instead", n, l.noAnswer(n.patience))
	}
	return nil
}

func (l *link) noAnswer(waited time.Duration) error {
	return errors.Errorf("no answer for %v (%v)", waited, cmp.Or(l.trouble, errors.New("the provider gives no reason")))
}

// Inbound has no end of a stream to go by. But a frame leaves only once this endpoint has it, so little can be late.
func (l *link) Inbound() bool {
	const lateBy = 100 * time.Millisecond
	defer l.lock()()
	return clock.Since(l.heardAt) < lateBy
}

// Dead is never known.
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
		return moved(slot, transport.NewHeapSlot(int(prefixOf(slot).length)))
	}
	for i, slot := range l.queue {
		l.queue[i] = evict(slot)
	}
	for number, slot := range l.inbox {
		l.inbox[number] = evict(slot)
	}
	if l.issued == (ticket{}) && l.held == (ticket{}) {
		l.signals, l.queue = nil, nil
		delete(n.links, l.peer)
	}
}
