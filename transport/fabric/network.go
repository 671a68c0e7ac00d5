package fabric

// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/clock"
	"goccl/internal/fork"
	"goccl/internal/handshake"
	"goccl/internal/netif"
	"goccl/transport"
)

// Options are what the user's settings ask for.
type Options struct {
	Adapters  string // as NCCL_IB_HCA writes them
	Nearby    string // adapters to try first, in order and between commas
	NoRDMA    bool
	Requested bool         // the user asked for libfabric, so any provider will do
	Sockets   netif.Choice // for a provider that needs no adapter
	Timeout   time.Duration
}

// An address has three parts: an id of the provider, the endpoint's random id, and the provider's name for the endpoint.
const providerIDSize, idSize, maxName = 8, 16, 256

type endpointID [idSize]byte

// Network implements transport.Network.
type Network struct {
	options   Options
	starts    sync.Once
	startErr  error
	offer     offer
	checksums bool
	speed     float64
	id        endpointID
	address   []byte
	doorbell  transport.Doorbell
	keys      handshake.Keyring
	wakeFile  fork.File     // an eventfd that wakes the background goroutine
	stopped   chan struct{} // nil unless the network has started

	mu       sync.Mutex // guards the rest, the links, and every call of the provider
	endpoint *C.Endpoint
	slab     slab
	links    map[endpointID]*link
	silent   map[endpointID]error // peers to which a round trip took too long
	inward   map[token]*link      // by the tokens that this end has issued
	outward  map[token]*link      // by the tokens that this end holds
	stuck    []*link              // the links that wait for the provider, a buffer or a reply
	sends    []sendOp             // by buffer
	unposted []transport.Slot     // receive buffers that the provider has yet to take
	done     [16]C.Completion

	registrations []*C.Object // by region of the slab
	grownAt       clock.Time

	polled, watched, closed bool
	broken                  error
}

// sendOp describes a send that the provider has. It is zero for a buffer that is free or receiving.
type sendOp struct {
	link   *link
	kind   frameKind
	number uint32 // of a data frame
	large  bool   // see largeFrame
}

// New returns a network that can admit secrets and be closed, and costs nothing. All else needs Start.
func New(doorbell transport.Doorbell, o Options) *Network {
	return &Network{options: o, doorbell: doorbell, links: map[endpointID]*link{}, silent: map[endpointID]error{},
		inward: map[token]*link{}, outward: map[token]*link{}}
}

// Start loads libfabric for a job of so many ranks, and makes an endpoint on the best provider that the options allow. Later
// calls only return the result of the first.
func (n *Network) Start(ranks int) error {
	n.starts.Do(func() { n.startErr = n.start(ranks) })
	return n.startErr
}

func (n *Network) start(ranks int) error {
	if err := n.options.withProvider(ranks, n.open); err != nil {
		n.release()
		return err
	}
	for range posted {
		slot, _ := n.slab.take(transport.SlotSize, 0) // a new slab has that many
		n.unposted = append(n.unposted, slot)
	}
	n.postReceives()
	n.stopped = make(chan struct{})
	go n.progressInBackground()
	return nil
}

func (n *Network) open(info *C.Info, chosen offer) error {
	n.checksums = chosen.mayUseTCP() && chosen.domain != "lo"
	n.offer, n.endpoint = chosen, (*C.Endpoint)(C.calloc(1, C.sizeof_Endpoint))
	if code := C.ofiOpen(n.endpoint, info, 4*regionBuffers); code != 0 {
		err := failure(C.GoString(n.endpoint.step), C.ssize_t(code))
		if code == -C.int(unix.ENOMEM) {
			err = lockedLimit(err)
		} else if code == -C.int(unix.EINVAL) && chosen.provider == "verbs;ofi_rxm" {
			err = errors.Wrap(err, "the adapter may need a smaller FI_UNIVERSE_SIZE")
		}
		return errors.Wrapf(err, "%v", n)
	}
	if err := n.addRegion(); err != nil {
		return errors.Wrapf(err, "%v", n)
	}
	name, length := make([]byte, maxName), C.size_t(maxName)
	if code := C.ofiName(n.endpoint, unsafe.Pointer(&name[0]), &length); code != 0 {
		return failure("fi_getname", C.ssize_t(code))
	}
	if info.adapter != nil && info.adapter.link != nil {
		n.speed = float64(info.adapter.link.bitsPerSecond) / 8
	}
	_, _ = rand.Read(n.id[:]) // documented never to fail
	providerID := sha256.Sum256(fmt.Append(nil, chosen.provider, info.addressFormat, info.endpoint.protocol, n.checksums))
	n.address = slices.Concat(providerID[:providerIDSize], n.id[:], name[:length])
	wakeFile, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err == nil {
		n.wakeFile = fork.Adopt(wakeFile)
	}
	return errors.Wrap(err, "making an eventfd")
}

func (n *Network) String() string { return n.offer.provider + " on " + n.offer.domain }

// MayUseTCP reports whether the provider may send its frames over TCP or UDP, in place of RDMA.
func (n *Network) MayUseTCP() bool { return n.offer.mayUseTCP() }

// Speed is the adapter's, in bytes a second, or 0 if it is unknown.
func (n *Network) Speed() float64 { return n.speed }

func (n *Network) Address() []byte { return n.address }

// CanTalk reports whether two addresses are of one provider.
func CanTalk(a, b []byte) bool {
	return min(len(a), len(b)) > providerIDSize+idSize && bytes.Equal(a[:providerIDSize], b[:providerIDSize])
}

func (n *Network) Admit(secret handshake.Secret) (stop func()) { return n.keys.Add(secret) }

func (n *Network) Connect(peer []byte, secret handshake.Name) (transport.Remote, error) {
	if !CanTalk(n.address, peer) || len(peer) > providerIDSize+idSize+maxName {
		return nil, errors.New("it has no address of this libfabric provider")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	id := endpointID(peer[providerIDSize:])
	l := n.links[id]
	if l == nil {
		l = &link{network: n, peer: id, name: peer[providerIDSize+idSize:]}
		n.links[id] = l
	}
	l.users++
	l.secrets = n.keys.Extend(l.secrets, secret)
	l.movedAt = clock.Now()
	return l, nil
}

func (n *Network) Watch() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.watched && len(n.links) > 0 {
		n.watched = true
		n.wake()
	}
}

// wake wakes the background goroutine. The write fails only if the eventfd's count is full, and the goroutine is then awake
// already.
func (n *Network) wake() { _, _ = unix.Write(n.wakeFile.FD, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

func (n *Network) Close() {
	if n.stopped == nil {
		return
	}
	n.exchangeFINs()
	n.mu.Lock()
	n.closed = true
	n.mu.Unlock()
	n.wake()
	<-n.stopped
	n.release()
}

// closeLimit is how long a provider may take to close. Nothing else watches that wait, since the communicators have ended.
const closeLimit = 5 * time.Second

// release frees the endpoint. If the provider is stuck, it leaves that to a goroutine.
func (n *Network) release() {
	n.wakeFile.Close()
	released := make(chan struct{})
	go func() {
		defer close(released)
		if n.endpoint != nil {
			C.ofiClose(n.endpoint, unsafe.SliceData(n.registrations), C.size_t(len(n.registrations)))
			C.free(unsafe.Pointer(n.endpoint))
		}
		n.slab.unmap()
	}()
	ctx, cancel := clock.WithTimeout(context.Background(), closeLimit)
	defer cancel()
	select {
	case <-released:
	case <-ctx.Done():
	}
}
