package tcp

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/codec"
	"goccl/internal/handshake"
	"goccl/internal/netif"
	"goccl/transport"
)

// MaxStreams is the most connections in one direction of a link.
const MaxStreams = 16

// Options are what the user's settings ask for.
type Options struct {
	Sockets     netif.Choice
	TLS         handshake.Encryption
	Compression codec.Mode
	Streams     int           // to another host; 0 chooses by the network's speed
	Timeout     time.Duration // how long a peer may be out of reach
}

// endpointID is random, so that an endpoint is not mistaken for an earlier one at its port.
type endpointID [16]byte

// Network implements transport.Network.
type Network struct {
	Options
	id       endpointID
	address  netif.Address
	speed    float64
	doorbell transport.Doorbell
	keys     handshake.Keyring
	socket   *netif.Listener
	listener *handshake.Listener // on that socket
	indirect sync.Map            // of Indirect, by the name of a secret
	ctx      context.Context     // ends at Close
	cancel   context.CancelFunc
	workers  sync.WaitGroup

	writer     writer
	usesWriter bool

	epochs    atomic.Uint64         // counts the sets of outward streams
	busyLinks atomic.Int32          // how many have had a large frame on its way at their last look
	broken    atomic.Pointer[error] // see failAllLinks

	mu        sync.Mutex // taken before a link's
	linksMade uint64
	poller    *poller // nil until the first link
	links     map[endpointID]*link
	unused    map[*link]bool // links that have no user here, and are kept because the peer may still use them
}

// Open starts to listen.
func Open(doorbell transport.Doorbell, o Options) (*Network, error) {
	socket, address, err := o.Sockets.Listen()
	if err != nil {
		return nil, err
	}
	n := &Network{Options: o, address: address, doorbell: doorbell, socket: socket, listener: handshake.NewListener(socket),
		links: map[endpointID]*link{}, unused: map[*link]bool{}, usesWriter: hasSpareCores()}
	n.writer.kicks = make(chan struct{}, 1)
	if offers := o.Sockets.Offers(); len(offers) > 0 {
		n.speed = offers[0].Speed
	}
	_, _ = rand.Read(n.id[:]) // documented never to fail
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.spawn(n.serve)
	return n, nil
}

// spawn runs f, which must return soon after Close.
func (n *Network) spawn(f func()) { n.workers.Go(n.guard(f)) }

// beginWork lets a caller from outside the network spawn goroutines, until it calls workers.Done. It reports false once Close has begun.
func (n *Network) beginWork() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ctx.Err() == nil {
		n.workers.Add(1)
		return true
	}
	return false
}

// guard is for a function that runs on a goroutine of its own.
func (n *Network) guard(f func()) func() {
	return func() {
		defer func() {
			if value := recover(); value != nil {
				n.failAllLinks(errors.Errorf("internal error, please report it: %v", value))
			}
		}()
		f()
	}
}

// failAllLinks makes every link report err. It is called when a goroutine has ended that any of them may be waiting for.
func (n *Network) failAllLinks(err error) { n.broken.CompareAndSwap(nil, &err) }

// Speed is that of the fastest allowed interface, in bytes a second, or 0 if it is unknown.
func (n *Network) Speed() float64 { return n.speed }

func (n *Network) Address() []byte {
	return slices.Concat(n.id[:], n.address.Marshal(netif.MaxAddress))
}

func (n *Network) Admit(secret handshake.Secret) (stop func()) {
	remove := n.keys.Add(secret)
	return func() {
		remove()
		n.mu.Lock()
		defer n.mu.Unlock()
		for l := range n.unused {
			n.dropIfAbandoned(l)
		}
	}
}

func (n *Network) Connect(peer []byte, secret handshake.Name) (transport.Remote, error) {
	address, ok := netif.ParseAddress(peer[min(len(peer), len(endpointID{})):])
	if !ok {
		return nil, errors.New("it has no TCP address")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.poller == nil {
		p, err := newPoller(n.doorbell)
		if err != nil {
			return nil, err
		}
		n.poller = p
		n.spawn(func() {
			if err := p.run(); err != nil {
				n.failAllLinks(err)
			}
		})
	}
	l := n.links[endpointID(peer)]
	if l == nil {
		l = n.newLink(endpointID(peer), address)
		n.links[l.peer] = l
	}
	delete(n.unused, l)
	l.addUser(secret)
	return l, nil
}

// release drops a user of l. A link whose connections work lasts as long as both endpoints, since the peer may be a communicator ahead.
func (n *Network) release(l *link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	l.users--
	if l.users == 0 {
		n.unused[l] = true
		n.dropIfAbandoned(l)
	}
}

// dropIfUnused follows a failed attempt to connect a link.
func (n *Network) dropIfUnused(l *link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.unused[l] {
		n.dropIfAbandoned(l)
	}
}

func (n *Network) dropIfAbandoned(l *link) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.isAbandoned() {
		l.shut()
		delete(n.links, l.peer)
		delete(n.unused, l)
	}
}

func (n *Network) Watch() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.poller != nil {
		n.poller.watchArrivals()
	}
}

func (n *Network) Close() {
	n.cancel()
	_ = n.listener.Close()
	if n.poller != nil {
		n.poller.stop()
	}
	n.mu.Lock()
	for _, l := range n.links { // A closed link starts no more goroutines.
		l.mu.Lock()
		l.shut()
		l.mu.Unlock()
	}
	n.mu.Unlock()
	n.workers.Wait()
	if n.poller != nil {
		n.poller.close()
	}
}
