package tcp

// The frames of one direction are numbered. Each frame's prefix tells how many have come in the other direction, and so lets the peer
// free those. A set of streams begins with a start from the sender. The receiver drops its earlier streams, and answers with the number
// of the frame that it needs next.

import (
	"encoding/binary"
	"io"
	"slices"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/transport"
)

const (
	// keptBytes bounds the frames that a sender keeps for lack of an acknowledgement.
	keptBytes = 64 << 20

	// A receiver with nothing to send acknowledges once it has had ackBytes. A frame counts for at least its slot.
	ackBytes, leastFrameBytes = 512 << 10, 1 << 10

	// numbersPerLink spaces out the first numbers of a network's links. If a link is dropped and made again, its peer may still have the
	// old one, and must not confuse their frames.
	numbersPerLink = 1 << 44
)

// start begins a set of streams.
type start struct {
	Epoch   uint64 // grows with each set of the sender's network
	First   uint64 // the number of the oldest frame that the sender has
	End     uint64 // and of the next that it will get
	Resumes bool
}

var errNotNeeded = errors.New("the link has other streams")

// sendOn makes a set the outward streams.
func (l *link) sendOn(s set) error {
	ctx, cancel := clock.WithTimeout(l.network.ctx, handshake.Timeout)
	defer cancel()
	l.noteCables(s)
	l.startMu.Lock()
	defer l.startMu.Unlock()
	var begin start
	var next uint64
	var asked time.Time
	err := s.during(ctx, func() (err error) {
		if begin, err = l.nextStart(s); err != nil {
			return err
		}
		asked = time.Now()
		return s[0].ask(begin, &next)
	})
	if err != nil {
		return err
	}
	roundTrip := time.Since(asked)
	if !s[0].Relayed {
		roundTrip = s[0].roundTrip()
	}
	pipes, err := s.pipes()
	if err != nil {
		return err
	}
	l.noteHowReached(s)
	defer l.network.doorbell.Ring()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || next < l.first || next > l.first+uint64(len(l.frames)) {
		closeAll(pipes)
		return errors.Errorf("the peer asks for frame %d, which this end does not have", next)
	}
	l.dropOutward()
	l.sent = max(l.sent, int(next-l.first))
	l.acknowledge(next)
	if l.epoch != 0 {
		l.reconnections++
	}
	l.out, l.epoch, l.relayed, l.roundTrip = pipes, begin.Epoch, s[0].Relayed, roundTrip
	l.sent, l.stamped, l.written, l.writing, l.filling, l.blocked = 0, 0, 0, 0, 0, false
	l.watchPaths(s)
	l.endSearch(sends)
	l.flush()
	return nil
}

// nextStart fails unless the link wants the set.
func (l *link) nextStart(s set) (start, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.wants(s) {
		return start{}, errNotNeeded
	}
	return start{l.network.epochs.Add(1), l.first, l.first + uint64(len(l.frames)), l.resumes}, nil
}

// wants reports whether a set should become the outward streams. It needs l.mu.
func (l *link) wants(s set) bool {
	if l.closed || l.epoch != 0 && !l.resumes {
		return false
	}
	broken, current := l.out == nil || l.searches[sends] != nil, s[0].Replaces >= l.epoch
	if s[0].Optional { // One that was begun before a failure may go over the very cable that has failed.
		return current && !broken && l.isImprovedBy(s)
	}
	return broken || current || l.isImprovedBy(s)
}

// replace has the sender make a new set, unless it has done so since an epoch.
func (l *link) replace(epoch uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.resumes && (l.out == nil || epoch >= l.epoch) {
		l.startSearch(sends, 0)
	}
}

// dropOutward needs l.mu. What the sockets have yet to send is lost, so that it does not compete with its own repetition.
func (l *link) dropOutward() {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	for _, p := range l.out {
		l.network.poller.forget(p.fd)
		p.reset()
	}
	l.out = nil
}

// outwardBroke needs l.mu. A link with nothing to repeat connects again only at its next frame.
func (l *link) outwardBroke(cause error) {
	cause = errors.Wrapf(cause, "the connection to %v broke", l.address.IPs())
	if !l.resumes {
		l.failure = cause
		return
	}
	l.dropOutward()
	if l.hasUnconfirmed() {
		l.startSearch(sends, 0)
	}
}

func (l *link) hasUnconfirmed() bool {
	return slices.ContainsFunc(l.frames, func(f outgoing) bool { return !prefixOf(f.slot).onlyAcks })
}

// acknowledge frees the frames below a number, as far as they are not being written. It needs l.mu.
func (l *link) acknowledge(number uint64) {
	l.acked = max(l.acked, number)
	freed := int(min(l.acked-l.first, uint64(l.sent)))
	l.countAsLeft(freed)
	for _, frame := range l.frames[:freed] {
		l.kept -= frame.weight()
		transport.FreeHeapSlot(frame.slot)
	}
	l.frames, l.first = slices.Delete(l.frames, 0, freed), l.first+uint64(freed)
	l.sent, l.left, l.stamped = l.sent-freed, l.left-freed, max(l.stamped-freed, 0)
}

// exchangeAcks follows a frame that has acknowledged more than before, or that makes an acknowledgement due.
func (l *link) exchangeAcks(theirs uint64, due bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if theirs <= l.first+uint64(len(l.frames)) {
		l.acknowledge(theirs)
	}
	if due && l.stamped == len(l.frames) { // or a frame that has yet to leave will carry it
		l.enqueue(prefix{onlyAcks: true}, outgoing{slot: transport.NewHeapSlot(0)})
		l.flush()
	}
	l.network.doorbell.Ring() // There may be room now.
}

func (l *link) Unconfirmed() (sent uint64, some bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.first + uint64(len(l.frames)), l.resumes && l.hasUnconfirmed()
}

func (l *link) Received() uint64 { return l.received.Load() }

func (l *link) Confirm(received uint64) { l.exchangeAcks(received, false) }

// receiveOn makes a set the inward streams.
func (l *link) receiveOn(s set) error {
	ctx, cancel := clock.WithTimeout(l.network.ctx, handshake.Timeout)
	defer cancel()
	var begin start
	if err := s.during(ctx, func() error { return s[0].receive(&begin) }); err != nil {
		return err
	}
	pipes, err := s.pipes()
	if err != nil {
		return err
	}
	l.noteHowReached(s)
	if err := l.takeInward(pipes, begin); err != nil {
		closeAll(pipes)
		return err
	}
	l.network.doorbell.Ring()
	return nil
}

// takeInward answers a start. The sender's frames count as having left from then on, so everything that can fail comes before the
// answer. The lock keeps Inbound from saying no in between.
func (l *link) takeInward(pipes []*pipe, begin start) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	if l.closed || begin.Epoch <= l.peerEpoch { // The sender has given up on that start.
		return errNotNeeded
	}
	for _, p := range pipes {
		if err := l.network.poller.addInward(p.fd); err != nil {
			l.receiveErr = errors.Wrapf(err, "cannot watch the connection from %v", l.address.IPs())
			return l.receiveErr
		}
	}
	next := max(l.received.Load(), begin.First)
	if n, err := pipes[0].write([][]byte{binary.LittleEndian.AppendUint64(nil, next)}); n == 0 || err != nil {
		return errors.New("the connection broke as it began")
	}
	l.dropInward()
	for _, p := range pipes {
		l.in = append(l.in, &stream{source: p, pipe: p})
	}
	l.received.Store(next)
	if next == begin.End { // Nothing is missing, so it is no bad sign that these streams bring no frame.
		l.failures = failureRun{}
	}
	l.peerEpoch, l.peerResumes, l.connectedAt, l.receiveErr = begin.Epoch, begin.Resumes, clock.Now(), nil
	l.receiving.Store(true)
	l.endSearch(receives)
	return nil
}

// inwardBroke has the streams of an epoch made again. The sender may not know of the failure, since only this end sees damage.
func (l *link) inwardBroke(epoch uint64, cause error) {
	const lasting = 5 * time.Second // Streams that break sooner, with no frame, are the same failure as before.
	l.mu.Lock()
	defer l.mu.Unlock()
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	if epoch != l.peerEpoch || l.closed {
		return
	}
	cause = errors.Wrapf(cause, "the connection from %v ended", l.address.IPs())
	if !l.peerResumes {
		if l.in[0].frames > 0 || !errors.Is(cause, io.EOF) { // else the dialer is trying again
			l.receiveErr = cause
		}
		return
	}
	if l.failures.cause == nil || clock.Since(l.connectedAt) > lasting {
		l.failures.first = clock.Now()
	}
	l.failures.last, l.failures.cause = clock.Now(), cause
	l.dropInward()
	l.startSearch(receives, epoch)
}
