package conn

// The sender of a connection makes the first offer, when it needs the connection or when the receiver says that it wants it.
//
//   - In peer memory, each end polls its own GPU. The sender offers its credit. The receiver maps that, and then offers its slots.
//   - In host memory, the sender offers both, in one piece.
//
// Either way, the receiver has all that it needs before the sender can send. So a small message outlives its sender.

import (
	"encoding/binary"
	"encoding/json"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/proxy"
	"goccl/internal/align"
	"goccl/internal/fork"
)

// Key names one of this rank's ends.
type Key struct {
	Peer  int
	Sends bool
	kernels.Geometry

	// Readers is empty, unless the sender's slots are read by several ranks, all over host memory. The sender must then give every
	// tile to all of them. Each has a connection of its own, so that it can return its own credit.
	Readers Readers
}

// seenFrom turns a peer's key into this rank's.
func (k Key) seenFrom(peer int) Key {
	k.Peer, k.Sends = peer, !k.Sends
	return k
}

// Readers is a list of ranks that can be compared.
type Readers struct{ packed string }

// ReadersOf takes them in any order.
func ReadersOf(ranks []int) Readers {
	var packed []byte
	for _, rank := range slices.Sorted(slices.Values(ranks)) {
		packed = binary.LittleEndian.AppendUint32(packed, uint32(rank))
	}
	return Readers{string(packed)}
}

func (r Readers) ranks() (ranks []int) {
	for word := range slices.Chunk([]byte(r.packed), 4) {
		ranks = append(ranks, int(binary.LittleEndian.Uint32(word)))
	}
	return ranks
}

// MarshalJSON writes the ranks.
func (r Readers) MarshalJSON() ([]byte, error) { return json.Marshal(r.ranks()) }

// UnmarshalJSON reads them.
func (r *Readers) UnmarshalJSON(text []byte) error {
	var ranks []int
	err := json.Unmarshal(text, &ranks)
	*r = ReadersOf(ranks)
	return err
}

// readers lists the ranks that have a connection on the same slots, at the sender or at one of them.
func (e *end) readers() []int {
	if ranks := e.Readers.ranks(); ranks != nil {
		return ranks
	}
	if e.Sends {
		return []int{e.Peer}
	}
	return []int{e.set.comm.Rank}
}

// offer is a connection's memory. In host memory, that comes with the note.
type offer struct {
	Key Key // the offering rank's
	At  location
}

type offered struct {
	*offer
	memory []byte // until it is pinned
}

// end is this rank's end of a connection.
type end struct {
	Key
	set     *Set
	view    kernels.Connection
	places  device.Region
	own     device.Region // in peer memory: the credit or the slots
	asked   bool          // it has sent its offer, or said that it wants one
	offered offered
	ready   bool
}

const creditBytes = int(unsafe.Sizeof(kernels.Credit{}))

// Connection returns nil until the connection exists. Advance makes it.
func (s *Set) Connection(key Key) *kernels.Connection {
	if e := s.endOf(key); e.ready {
		return &e.view
	}
	return nil
}

func (s *Set) endOf(key Key) *end {
	if e := s.ends[key]; e != nil {
		return e
	}
	e := &end{Key: key, set: s, view: kernels.Connection{
		Peer: uint32(key.Peer), SlotsAt: uint32(key.SlotAt(0)), SlotBytes: uint32(key.SlotBytes), Depth: uint16(key.Depth), Lanes: uint8(key.Lanes),
	}}
	s.ends[key] = e
	s.begin(e)
	return e
}

func (e *end) peer() int { return e.Peer }

func (e *end) advance() (finished, working bool, err error) {
	s := e.set
	path, chosen := s.PathTo(e.Peer)
	if !chosen {
		return false, false, nil
	}
	if ready, err := e.take(&e.places, e.PlacesBytes()); !ready {
		return false, true, err
	}
	e.view.Places = e.places.Addr
	if path != Proxy {
		e.view.Bell = s.pairs[e.Peer].bell
	}
	switch {
	case path == Proxy:
		e.ready, err = true, e.connectToProxy()
	case path == Host:
		e.ready, err = e.connectInHostMemory()
	case e.Peer == s.comm.Rank:
		e.ready, err = e.connectToSelf()
		working = true
	default:
		e.ready, working, err = e.connectInPeerMemory()
	}
	e.ready = e.ready && err == nil
	if e.ready {
		s.comm.Log.Named("GRAPH").Sugar().Debugf("connected to rank %d in %v: %+v", e.Peer, path, e.Key)
	}
	return e.ready, working, err
}

// take reports whether a region is ready, and allocates it at first.
func (e *end) take(r *device.Region, bytes int) (ready bool, err error) {
	d := e.set.comm.Device()
	if r.Addr == 0 {
		if *r, err = e.set.Pool.Take(d, bytes); err != nil {
			return false, err
		}
	}
	return r.Ready(d)
}

// takeOwn is take for the part that lies in this end's GPU.
func (e *end) takeOwn() (ready bool, err error) {
	if e.Sends {
		ready, err = e.take(&e.own, creditBytes)
		e.view.Credit = e.own.Addr
	} else {
		ready, err = e.take(&e.own, e.Bytes())
		e.view.Headers = e.own.Addr
	}
	return ready, err
}

func (e *end) connectToProxy() error {
	s := e.set
	memory, err := s.Proxy.Ring(e.Peer, e.Sends, e.Geometry, s.own.GPU.UUID)
	if err != nil {
		return err
	}
	if e.view.Headers, err = s.pin(memory); err != nil {
		return err
	}
	e.view.Credit, e.view.Proxied = e.view.Headers+cuda.Ptr(proxy.CreditAt(e.Geometry)), true
	if e.ForMessages {
		e.view.Bell = e.view.Credit + cuda.Ptr(unsafe.Offsetof(kernels.Credit{}.ProxyBell))
	}
	s.useProxy()
	return nil
}

func (e *end) connectToSelf() (ready bool, err error) {
	other := e.set.endOf(e.seenFrom(e.Peer))
	for _, each := range []*end{e, other} {
		if ready, err := each.takeOwn(); !ready {
			return false, err
		}
	}
	e.view.Headers, e.view.Credit = max(e.view.Headers, other.view.Headers), max(e.view.Credit, other.view.Credit)
	return true, nil
}

// want asks for the sender's offer, unless it has come, and reports whether it has.
func (e *end) want() bool {
	if e.offered.offer == nil && !e.asked {
		e.asked = true
		e.set.send(e.Peer, note{Want: &e.Key})
	}
	return e.offered.offer != nil
}

func (e *end) connectInPeerMemory() (ready, working bool, err error) {
	s := e.set
	if ready, err := e.takeOwn(); !ready {
		return false, true, err
	}
	if e.Sends && !e.asked {
		e.asked, err = true, e.offerOwn()
	}
	if err != nil || !e.want() {
		return false, false, err
	}
	theirs, err := s.reach(e.Peer, e.offered.At)
	if err != nil {
		return false, false, err
	}
	if e.Sends {
		e.view.Headers = theirs
		return true, false, nil
	}
	e.view.Credit = theirs
	return true, false, e.offerOwn()
}

func (e *end) offerOwn() error {
	at, err := e.set.locate(e.own, e.Peer)
	if err == nil {
		e.set.send(e.Peer, note{Offer: &offer{e.Key, at}})
	}
	return err
}

// creditOf is where a reader's credit lies in host memory.
func (e *end) creditOf(reader int) int {
	return align.Up(e.Bytes(), 128) + slices.Index(e.readers(), reader)*creditBytes
}

func (e *end) connectInHostMemory() (ready bool, err error) {
	s := e.set
	if e.Sends {
		if !e.asked {
			err = e.offerHostMemory()
		}
		return s.hasDelivered(e.Peer), err
	}
	if !e.want() {
		return false, nil
	}
	memory := e.offered.memory
	e.offered.memory = nil
	e.view.Headers, err = s.pin(memory)
	e.view.Credit = e.view.Headers + cuda.Ptr(e.creditOf(s.comm.Rank))
	return true, err
}

// offerHostMemory does so for the connections of all readers.
func (e *end) offerHostMemory() error {
	s, readers := e.set, e.readers()
	memory, file, err := newSharedMemory(e.creditOf(readers[len(readers)-1]) + creditBytes)
	if err != nil {
		return err
	}
	defer file.Close()
	addr, err := s.pin(memory)
	if err != nil {
		return err
	}
	for _, reader := range readers {
		key := e.Key
		key.Peer = reader
		each := s.endOf(key)
		each.asked, each.view.Headers, each.view.Credit = true, addr, addr+cuda.Ptr(e.creditOf(reader))
		fd, err := unix.FcntlInt(uintptr(file.FD), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return fault.Wrap(fault.System, err, "cannot share a connection's memory with rank %d", reader)
		}
		s.send(reader, note{Offer: &offer{Key: key}}, fork.Adopt(fd))
	}
	return nil
}
