package tcp

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/codec"
	"goccl/internal/handshake"
	"goccl/internal/netif"
	"goccl/transport"
)

var (
	_ transport.ZeroCopy = (*link)(nil)
	_ transport.Resuming = (*link)(nil)
)

// link is the two directions to one peer.
type link struct {
	network *Network
	peer    endpointID
	address netif.Address
	resumes bool // it keeps its frames until they are acknowledged, and so survives the loss of its streams
	users   int  // guarded by network.mu

	pending     atomic.Int32  // the user's frames that have not left
	receiving   atomic.Bool   // there are inward streams, and they have not ended
	received    atomic.Uint64 // the number of the next frame to come
	unacked     atomic.Int64  // the bytes that have come since the peer was last told that
	inFlight    atomic.Int64  // the bytes that fill it, if it is long and has been measured
	cannotDial  atomic.Bool   // the last set had to be made another way
	callingBack [roles]atomic.Bool
	compression codec.Policy

	startMu   sync.Mutex // is held while outward streams are started; taken before mu
	measureMu sync.Mutex // is held by Measure

	mu       sync.Mutex // shared by the link's user, the poller, and the goroutines that connect it
	secrets  []handshake.Name
	closed   bool
	failure  error // of a link that does not resume
	searches [roles]*search
	partial  map[assignment]*partialSet
	measurer *measurer
	cables   map[string]*cable // by the interface's name
	sender
	watcher

	writeMu sync.Mutex // is held while the network's writer is in a system call; taken after mu

	receiveMu sync.Mutex // taken after mu
	receiver
}

func (n *Network) newLink(peer endpointID, address netif.Address) *link {
	l := &link{network: n, peer: peer, address: address, cables: map[string]*cable{}}
	l.resumes = !l.isLocal() || n.TLS == handshake.EncryptAll // Loopback does not break, and only without TLS can it save the copy.
	n.linksMade++
	l.first = n.linksMade * numbersPerLink
	l.acked, l.compression.Mode = l.first, n.Compression
	return l
}

func (l *link) isLocal() bool { return l.address.Network == l.network.address.Network }

func (l *link) routes() []netif.Route { return l.address.Routes(l.network.address) }

func (l *link) secretNames() []handshake.Name {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.secrets)
}

// addUser gives a new communicator a whole timeout in which to reach the peer, whatever has happened to earlier ones.
func (l *link) addUser(secret handshake.Name) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	l.users++
	l.secrets = l.network.keys.Extend(l.secrets, secret)
	l.failures = failureRun{}
	for _, own := range []role{sends, receives} {
		if s := l.searches[own]; s != nil { // It may be in a long pause, or waiting for an answer that was lost.
			l.endSearch(own)
			l.startSearch(own, s.replaces)
		}
	}
}

func (l *link) Release(s transport.Slot) { transport.FreeHeapSlot(s) }

// Dead is always false, because a connection can end while its process lives.
func (l *link) Dead() bool { return false }

func (l *link) Close() { l.network.release(l) }

func (l *link) Pending() int { return int(l.pending.Load()) }

func (l *link) Inbound() bool {
	l.receiveMu.Lock() // a set that has been answered may be about to be added
	defer l.receiveMu.Unlock()
	return l.receiving.Load()
}

func (l *link) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	if broken := l.network.broken.Load(); broken != nil {
		return *broken
	}
	if timeout := l.network.Timeout; timeout > 0 {
		if l.failures.cause != nil && l.failures.last.Sub(l.failures.first) > timeout {
			return errors.Wrapf(l.failures.cause, "no frame has come through for %v, though the connection was made again", timeout)
		}
		for _, s := range l.searches[:measures] {
			if s != nil && clock.Since(s.since) > timeout {
				return l.whyNotFound(s)
			}
		}
	}
	return cmp.Or(l.failure, l.receiveErr)
}

// whyNotFound needs l.mu. The search may be nil.
func (l *link) whyNotFound(s *search) error {
	if s != nil && s.err != nil {
		return s.err
	}
	routes := l.routes()
	return describeFailures(routes, make([]error, len(routes)))
}

// isAbandoned reports whether a link that has no user here can be dropped: the peer has closed its end, or is out of reach.
func (l *link) isAbandoned() bool {
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	pipes := slices.Concat(l.out, l.inward())
	searching := slices.ContainsFunc(l.searches[:], func(s *search) bool { return s != nil })
	failing := slices.ContainsFunc(l.searches[:], func(s *search) bool { return s != nil && s.err != nil })
	return len(pipes) == 0 && !searching || failing && (l.resumes || len(pipes) == 0) || slices.ContainsFunc(pipes, (*pipe).hungUp)
}

// shut lets the kernel deliver the frames that have left.
func (l *link) shut() {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	l.receiveMu.Lock()
	defer l.receiveMu.Unlock()
	for own := range roles {
		l.endSearch(own)
	}
	for _, p := range l.out {
		l.network.poller.forget(p.fd)
	}
	closeAll(l.out)
	l.closed, l.out = true, nil
	l.dropInward()
}
