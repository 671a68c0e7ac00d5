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

var _ transport.ZeroCopy = (*link)(nil)

// link is the two directions to one peer.
type link struct {
	network *Network
	peer    endpointID
	address netif.Address
	users   int // guarded by network.mu

	pending   atomic.Int32 // len(queue)
	receiving atomic.Bool  // all inward streams are connected, and have not ended

	mu      sync.Mutex // shared by the link's user, the poller, and the goroutines that connect it
	secrets []handshake.Name
	closed  bool
	failure error
	sender

	writeMu sync.Mutex // is held while the network's writer is in a system call; taken after mu

	receiveMu sync.Mutex // taken after mu
	place     transport.Placer
	receiver
}

func (l *link) Release(s transport.Slot) { transport.FreeHeapSlot(s) }

// Dead is always false, because a connection can end while its process lives.
func (l *link) Dead() bool { return false }

func (l *link) Close() { l.network.release(l) }

func (l *link) Pending() int { return int(l.pending.Load()) }

func (l *link) Inbound() bool {
	l.receiveMu.Lock() // a stream that has been answered may be about to be added
	defer l.receiveMu.Unlock()
	return l.receiving.Load()
}

func (l *link) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	if errors.Is(l.receiveErr, transport.ErrDamaged) {
		return l.receiveErr // any other trouble follows from it
	}
	if broken := l.network.broken.Load(); broken != nil {
		return *broken
	}
	switch timeout := l.network.Timeout; {
	case l.failure != nil || timeout == 0:
	case l.dialing && clock.Since(l.dialingSince) > timeout:
		if l.dialErr == nil {
			routes := l.address.Routes(l.network.address)
			return describeFailures(routes, make([]error, len(routes)))
		}
		return l.dialErr
	case l.unacknowledgedFor() > timeout:
		return errors.Errorf("nothing sent to %v has been acknowledged for %v", l.address.IPs(), timeout)
	}
	return cmp.Or(l.failure, l.receiveErr)
}

// unacknowledgedFor is how long the kernel has been seen to retransmit with no acknowledgement. TCP_USER_TIMEOUT would not do:
// it also ends a connection whose reader is merely busy.
func (l *link) unacknowledgedFor() time.Duration {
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

// isAbandoned reports whether a link that has no user here can be dropped: the peer has closed its end, or has never seen it.
func (l *link) isAbandoned() bool {
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	pipes := slices.Concat(l.out, l.inward())
	return len(pipes) == 0 && (!l.dialing || l.dialErr != nil) || slices.ContainsFunc(pipes, (*pipe).hungUp)
}

func (l *link) shut() {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	for _, p := range l.out {
		l.network.poller.forget(p.fd)
	}
	closeAll(l.out)
	l.closed, l.out = true, nil
	l.dropStreams()
}
