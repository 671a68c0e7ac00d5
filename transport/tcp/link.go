package tcp

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/internal/netif"
	"goccl/transport"
)

// link implements transport.Remote.
type link struct {
	network *Network
	peer    endpointID
	address netif.Address
	users   int // guarded by network.mu

	pending atomic.Int32 // len(queue)
	hearing atomic.Bool  // there are inward streams, and they have not ended

	mu      sync.Mutex // the link's user shares it with the poller and with those who connect it
	secrets []handshake.Name
	closed  bool
	failure error
	sender
	receiver
}

func (l *link) Release(s transport.Slot) { transport.FreeHeapSlot(s) }

// Dead is never known: a connection can end while its process lives.
func (l *link) Dead() bool { return false }

func (l *link) Close() { l.network.release(l) }

func (l *link) Pending() int { return int(l.pending.Load()) }

func (l *link) Inbound() bool {
	l.mu.Lock() // a stream that has been answered may be about to be added
	defer l.mu.Unlock()
	return l.hearing.Load()
}

func (l *link) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if errors.Is(l.lost, transport.ErrDamaged) {
		return l.lost // any other trouble follows from it
	}
	if broken := l.network.broken.Load(); broken != nil {
		return *broken
	}
	switch patience := l.network.Patience; {
	case l.failure != nil || patience == 0:
	case l.dialing && clock.Since(l.dialingSince) > patience:
		if l.trouble == nil {
			routes := l.address.Routes(l.network.address)
			return describeFailures(routes, make([]error, len(routes)))
		}
		return l.trouble
	case l.unanswered() > patience:
		return errors.Errorf("nothing sent to %v has been acknowledged for %v", l.address.IPs(), patience)
	}
	return cmp.Or(l.failure, l.lost)
}

// unanswered is how long the kernel has been seen to retransmit in vain. TCP_USER_TIMEOUT would also end a connection
// whose reader is merely busy.
func (l *link) unanswered() time.Duration {
	var acknowledged uint64
	retrying := false
	for _, p := range l.out {
		if info, err := unix.GetsockoptTCPInfo(p.fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil && info.Retransmits > 0 {
			retrying, acknowledged = true, acknowledged+info.Bytes_acked
		}
	}
	if !retrying || acknowledged != l.acknowledged {
		l.acknowledged, l.answeredAt = acknowledged, clock.Now()
	}
	return clock.Since(l.answeredAt)
}

// deserted reports whether a link that has no user here can go: the peer has closed its end, or has never seen it.
func (l *link) deserted() bool {
	pipes := slices.Concat(l.out, l.inward())
	return len(pipes) == 0 && (!l.dialing || l.trouble != nil) || slices.ContainsFunc(pipes, (*pipe).hungUp)
}

func (l *link) shut() {
	for _, p := range l.out {
		l.network.poller.forget(p.fd)
	}
	closeAll(l.out)
	l.closed, l.out = true, nil
	l.dropStreams()
}
