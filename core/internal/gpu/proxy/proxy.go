package proxy

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/host"
	"goccl/internal/align"
	"goccl/transport"
)

// MostBytes is the largest tile. With its headers, it fills two of the kernel's 64 KiB segments.
const MostBytes = transport.SlotSize - transport.SlotSize/128

// Proxy serves one rank of a communicator. Its methods are safe for concurrent use.
type Proxy struct {
	comm *host.Comm
	fail func(error)
	gpus sync.Map // of the peers that have said hello, by rank

	Servers Servers // is set before any Ring; see reducer.go

	// The engine's lock guards these.
	peers     []*peer
	byRank    map[int]*peer
	toServers peer
	gpu       [16]byte
	progress  Progress
	traced    map[Call][]*Trace
	payload   []byte // scratch space

	arrivals []atomic.Uint32 // by rank; nil until a frame has come
	counted  atomic.Bool     // arrivals is set
}

// peer is the rings to and from one rank.
type peer struct {
	rank     int
	outgoing []*ring // by the number that this end has given them
	incoming []*ring // by the sender's number; nil where it has not been opened
	all      map[ringKey]*ring
	leaving  []sentTile
	greeted  bool
}

type ringKey struct {
	kernels.Geometry
	sends bool
}

// ring is one end of a connection.
type ring struct {
	kernels.Geometry
	memory []byte
	credit *kernels.Credit
	number uint8 // the sender's
	opened bool  // the sender has told the receiver of it
	given  bool  // Ring has returned it, so its memory is the caller's to unmap

	counts   []uint32 // by lane: tiles sent or received
	returned []uint32 // at a receiver, by lane: the credit that it has sent
	posted   []uint32 // likewise, the tags
	nextLane int
	due      bool // of a ring for messages: its kernel has rung, and not all has been sent since
}

// The kinds of frame.
const (
	helloFrame = iota // names the sender's GPU
	openFrame
	creditFrame
	tileFrame // plus the tile's protocol
)

// Progress is what has happened since the last pass.
type Progress struct {
	Moved    bool
	Provided uint8 // a bit for each kernels.Need that a kernel may have had
	Streams  bool  // a large tile has arrived, so more are likely to follow

	// OwesCredit is set if a link was too full for the credit of a message. The sender's next one may be waiting for that.
	OwesCredit bool
}

// New must come before other ranks know the name of comm. fail is called under the engine's lock, and must not block.
func New(comm *host.Comm, fail func(error)) *Proxy {
	p := &Proxy{comm: comm, fail: fail, toServers: peer{rank: comm.Size}}
	comm.SetRawReceiver(p)
	return p
}

// CreditAt is the offset of a ring's kernels.Credit, which follows its slots.
func CreditAt(g kernels.Geometry) int { return align.Up(g.Bytes(), 128) }

// Ring returns the memory of a connection's end, which the caller pins, and unmaps once the host.Comm is closed. It needs nothing of
// the peer. The peer learns that this rank is on the given GPU.
func (p *Proxy) Ring(rank int, sends bool, g kernels.Geometry, gpu [16]byte) (memory []byte, err error) {
	err = fault.ErrDestroyed
	p.comm.WithRawLinks(func(host.RawLinks) {
		var r *ring
		p.gpu = gpu
		if r, err = p.peer(rank).ring(ringKey{g, sends}); err == nil {
			r.given, memory = true, r.memory
		}
	})
	return memory, err
}

// GPUOf returns a peer's GPU, once that rank has a ring for this one.
func (p *Proxy) GPUOf(rank int) (gpu [16]byte, known bool) {
	found, known := p.gpus.Load(rank)
	gpu, _ = found.([16]byte)
	return gpu, known
}

// Arrivals counts the frames that have come from a rank.
func (p *Proxy) Arrivals(rank int) uint32 {
	if !p.counted.Load() {
		return 0
	}
	return p.arrivals[rank].Load()
}

func (p *Proxy) peer(rank int) *peer {
	if rank == p.comm.Size {
		return &p.toServers
	}
	if p.byRank == nil {
		p.byRank, p.arrivals = map[int]*peer{}, make([]atomic.Uint32, p.comm.Size)
		p.counted.Store(true)
	}
	if p.byRank[rank] == nil {
		p.byRank[rank] = &peer{rank: rank}
		p.peers = append(p.peers, p.byRank[rank])
	}
	return p.byRank[rank]
}

// ring returns one that it makes at first use.
func (to *peer) ring(key ringKey) (*ring, error) {
	if r := to.all[key]; r != nil {
		return r, nil
	}
	bytes := CreditAt(key.Geometry) + int(unsafe.Sizeof(kernels.Credit{}))
	memory, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fault.Wrap(fault.System, err, "cannot map %d bytes for a connection to rank %d", bytes, to.rank)
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // or a fork could move the pages from under the GPU
	r := &ring{Geometry: key.Geometry, memory: memory, credit: (*kernels.Credit)(unsafe.Pointer(&memory[CreditAt(key.Geometry)])),
		counts: make([]uint32, key.AllLanes()), returned: make([]uint32, key.AllLanes())}
	if to.all == nil {
		to.all = map[ringKey]*ring{}
	}
	to.all[key] = r
	if key.sends {
		r.number, to.outgoing = uint8(len(to.outgoing)), append(to.outgoing, r)
	}
	return r, nil
}

func (r *ring) header(index int) *kernels.Header {
	return (*kernels.Header)(unsafe.Pointer(&r.memory[index*int(unsafe.Sizeof(kernels.Header{}))]))
}

// payload is where a tile lies.
func (r *ring) payload(index int, protocol kernels.Protocol, bytes int) []byte {
	slot := r.memory[r.SlotAt(index):r.SlotAt(index+1):r.SlotAt(index+1)]
	if protocol == kernels.LL {
		slot = slot[r.LinesAt:]
	}
	return slot[:bytes]
}

// Pass does a bounded amount of work, and never waits. Credit that no sender is likely to need yet waits for a frame to travel with,
// unless idle is set.
func (p *Proxy) Pass(idle bool) (progress Progress) {
	const framesAtOnce = 2 // each way, so that neither starves the other
	p.comm.WithRawLinks(func(links host.RawLinks) {
		for _, other := range p.peers {
			if !other.greeted {
				_, other.greeted = links.Send(other.rank, host.RawHeader{Bytes: [3]uint8{helloFrame}}, p.gpu[:])
			}
			sentSmall := false
			for _, r := range other.outgoing {
				sentSmall = p.sendTiles(links, other, r, framesAtOnce) || sentSmall
			}
			for _, r := range other.incoming {
				if r != nil {
					p.returnCredit(links, other.rank, r, idle || sentSmall)
				}
			}
			p.countFlushed(links, other)
		}
		for _, other := range p.peers {
			for i := 0; i < framesAtOnce && links.Receive(other.rank); i++ {
				p.progress.Moved = true
			}
		}
		p.exchangeWithServers()
		progress, p.progress = p.progress, Progress{}
	})
	return progress
}

// Close follows that of the host.Comm.
func (p *Proxy) Close() {
	for _, other := range p.peers {
		for _, r := range other.all {
			if !r.given {
				_ = unix.Munmap(r.memory)
			}
		}
	}
	p.peers = nil
}
