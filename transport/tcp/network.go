package tcp

import (
	"context"
	"crypto/rand"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/internal/netif"
	"goccl/transport"
)

// MaxStreams is the most connections in one direction of a link.
const MaxStreams = 16

// Options are what the user's settings ask for.
type Options struct {
	Sockets netif.Choice
	TLS     handshake.Encryption
	Streams int           // to another host; 0 chooses by the network's speed
	Timeout time.Duration // how long a peer may be out of reach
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
	listener *handshake.Listener
	ctx      context.Context // ends at Close
	cancel   context.CancelFunc
	workers  sync.WaitGroup

	writer     writer
	usesWriter bool

	attempts atomic.Uint64         // counts the sets of streams that were dialed
	broken   atomic.Pointer[error] // see failAllLinks

	mu     sync.Mutex // taken before a link's
	poller *poller    // nil until the first link
	links  map[endpointID]*link
	unused map[*link]bool // links that have no user here, and are kept because the peer may still use them
}

// Open starts to listen.
func Open(doorbell transport.Doorbell, o Options) (*Network, error) {
	socket, address, err := o.Sockets.Listen()
	if err != nil {
		return nil, err
	}
	n := &Network{Options: o, address: address, doorbell: doorbell, listener: handshake.NewListener(socket),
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
func (n *Network) spawn(f func()) {
	n.workers.Go(func() {
		defer func() {
			if value := recover(); value != nil {
				n.failAllLinks(errors.Errorf("internal error, please report it: %v", value))
			}
		}()
		f()
	})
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
		l = &link{network: n, peer: endpointID(peer), address: address}
		n.links[l.peer] = l
	}
	delete(n.unused, l)
	l.users++
	l.mu.Lock()
	defer l.mu.Unlock()
	l.secrets = n.keys.Extend(l.secrets, secret)
	if l.out == nil {
		l.failure, l.dialingSince = nil, clock.Now() // the peer may have refused only the old secrets
	}
	return l, nil
}

// release drops a user of l. A link that has connections lasts as long as both endpoints, so that the two never
// disagree about its state.
func (n *Network) release(l *link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	l.users--
	if l.users == 0 {
		n.unused[l] = true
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
	n.workers.Wait()
	for _, l := range n.links {
		l.shut()
	}
	if n.poller != nil {
		n.poller.close()
	}
}

// streamsTo is the number of connections to a peer. It is more than one where a single flow is known to fall short: above 10
// Gbit/s, and in clouds, whose interfaces report no speed.
func (n *Network) streamsTo(peer netif.Address) int {
	switch {
	case n.Streams > 0:
		return min(n.Streams, MaxStreams)
	case peer.Network == n.address.Network || n.speed > 0 && n.speed <= 10e9/8:
		return 1
	default:
		return 4
	}
}

func (n *Network) serve() {
	for n.ctx.Err() == nil {
		conn, err := n.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, for now
			time.Sleep(10 * time.Millisecond)
			continue
		}
		n.spawn(func() { n.accept(conn.(*handshake.Conn)) })
	}
}
