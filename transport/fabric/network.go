// Package fabric links endpoints through libfabric's reliable, connectionless endpoints: InfiniBand, RoCE, EFA and
// others. The library is loaded at run time.
package fabric

// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"bytes"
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
	Adapters string // as NCCL_IB_HCA writes them
	Nearby   string // adapters to try first, in order and between commas
	NoRDMA   bool
	Asked    bool         // the user asked for libfabric, so any provider will do
	Sockets  netif.Choice // for a provider that needs no adapter
	Patience time.Duration
}

// An address is a dialect, which tells providers apart; an endpoint's random id; and the provider's name for it.
const dialectSize, idSize, maxName = 8, 16, 256

type endpointID [idSize]byte

// Network implements transport.Network.
type Network struct {
	patience  time.Duration
	start     func() error
	offer     offer
	checksums bool
	speed     float64
	id        endpointID
	address   []byte
	bell      transport.Bell
	keys      handshake.Keyring
	alarm     fork.File     // an eventfd that wakes the background
	stopped   chan struct{} // nil unless the network has started

	mu       sync.Mutex // guards the rest, the links, and every call of the provider
	station  *C.Station
	slab     *slab
	links    map[endpointID]*link
	silent   map[endpointID]error // peers to which a round trip took too long
	inward   map[ticket]*link     // by the tickets that this end has issued
	outward  map[ticket]*link     // and that it holds
	stuck    []*link              // those that wait for the provider, a buffer or a welcome
	flights  [largeBuffers + smallBuffers]flight
	unposted []transport.Slot // receive buffers that the provider has yet to take
	done     [16]C.Completion

	polled, watched, closed bool
	broken                  error
}

// flight is a send that the provider has. That of a receive is zero.
type flight struct {
	link   *link
	kind   frameKind
	number uint32 // of a data frame
}

// New returns a network that can admit secrets and be closed, and costs nothing. All else needs Start.
func New(bell transport.Bell, o Options) *Network {
	n := &Network{patience: o.Patience, bell: bell, links: map[endpointID]*link{}, silent: map[endpointID]error{},
		inward: map[ticket]*link{}, outward: map[ticket]*link{}}
	n.start = sync.OnceValue(func() error { return n.startWith(o) })
	return n
}

// Start loads libfabric, and makes an endpoint on the best provider that the options allow. Later calls only return
// the result of the first.
func (n *Network) Start() error { return n.start() }

func (n *Network) startWith(o Options) error {
	if err := o.withProvider(n.open); err != nil {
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

func (n *Network) open(info *C.Info, chosen offer) (err error) {
	if n.slab, err = newSlab(); err != nil {
		return err
	}
	n.checksums = chosen.mayUseTCP() && chosen.domain != "lo"
	n.offer, n.station = chosen, (*C.Station)(C.calloc(1, C.sizeof_Station))
	code := C.ofiOpen(n.station, info, C.size_t(4*len(n.flights)), unsafe.Pointer(&n.slab.memory[0]), C.size_t(slabSize))
	if code != 0 {
		err = failure(C.GoString(n.station.step), C.ssize_t(code))
		if code == -C.int(unix.ENOMEM) {
			err = lockedLimit(err)
		}
		return errors.Wrapf(err, "%v", n)
	}
	name, length := make([]byte, maxName), C.size_t(maxName)
	if code := C.ofiName(n.station, unsafe.Pointer(&name[0]), &length); code != 0 {
		return failure("fi_getname", C.ssize_t(code))
	}
	if info.adapter != nil && info.adapter.link != nil {
		n.speed = float64(info.adapter.link.bitsPerSecond) / 8
	}
	_, _ = rand.Read(n.id[:]) // documented never to fail
	dialect := sha256.Sum256(fmt.Append(nil, chosen.provider, info.addressFormat, info.endpoint.protocol, n.checksums))
	n.address = slices.Concat(dialect[:dialectSize], n.id[:], name[:length])
	alarm, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err == nil {
		n.alarm = fork.Adopt(alarm)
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
	return min(len(a), len(b)) > dialectSize+idSize && bytes.Equal(a[:dialectSize], b[:dialectSize])
}

func (n *Network) Admit(secret handshake.Secret) (stop func()) { return n.keys.Add(secret) }

func (n *Network) Connect(peer []byte, secret handshake.Name) (transport.Remote, error) {
	if !CanTalk(n.address, peer) || len(peer) > dialectSize+idSize+maxName {
		return nil, errors.New("it has no address of this libfabric provider")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	id := endpointID(peer[dialectSize:])
	l := n.links[id]
	if l == nil {
		l = &link{network: n, peer: id, name: peer[dialectSize+idSize:]}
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

// wake fails only if the alarm's count is full, and it is then awake already.
func (n *Network) wake() { _, _ = unix.Write(n.alarm.FD, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

func (n *Network) Close() {
	if n.stopped == nil {
		return
	}
	n.mu.Lock()
	n.closed = true
	n.mu.Unlock()
	n.wake()
	<-n.stopped
	n.release()
}

func (n *Network) release() {
	if n.station != nil {
		C.ofiClose(n.station)
		C.free(unsafe.Pointer(n.station))
	}
	if n.slab != nil {
		n.slab.unmap()
	}
	n.alarm.Close()
}
