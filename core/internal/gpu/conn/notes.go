package conn

import (
	"encoding/json"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"goccl/core/internal/fault"
	"goccl/internal/clock"
	"goccl/internal/fork"
	"goccl/internal/memfile"
)

// note is what one rank tells another of its host. It has one of the pointers.
type note struct {
	From     int
	Hello    *hello    `json:",omitempty"`
	Decision *decision `json:",omitempty"`
	Want     *Key      `json:",omitempty"` // asks the sender of a connection for an offer
	Offer    *offer    `json:",omitempty"`

	memory []byte // that has come with it
}

// Inbox keeps a rank's notes until its Set takes them. The zero value is ready, so it can exist before the ranks have met. Its methods
// are safe for concurrent use.
type Inbox struct {
	mu      sync.Mutex
	notes   []arrivedNote
	arrived func()
	closed  bool
}

type arrivedNote struct{ text, memory []byte }

// Deliver takes over the memory, which may be nil.
func (in *Inbox) Deliver(text, memory []byte) {
	in.mu.Lock()
	closed, arrived := in.closed, in.arrived
	if !closed {
		in.notes = append(in.notes, arrivedNote{text, memory})
	}
	in.mu.Unlock()
	if closed {
		unmap(memory)
	} else if arrived != nil {
		arrived()
	}
}

// Close drops the notes, and any that come later.
func (in *Inbox) Close() {
	in.mu.Lock()
	in.closed = true
	in.mu.Unlock()
	for _, n := range in.take() {
		unmap(n.memory)
	}
}

func (in *Inbox) listen(arrived func()) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.arrived = arrived
}

func (in *Inbox) take() (notes []arrivedNote) {
	in.mu.Lock()
	defer in.mu.Unlock()
	notes, in.notes = in.notes, nil
	return notes
}

func (in *Inbox) isEmpty() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return len(in.notes) == 0
}

func unmap(memory []byte) {
	if memory != nil {
		_ = unix.Munmap(memory)
	}
}

// accept gives a note to the set-up that it belongs to, and begins that if need be.
func (s *Set) accept(arrived arrivedNote) error {
	n := note{memory: arrived.memory}
	if err := json.Unmarshal(arrived.text, &n); err != nil {
		unmap(n.memory)
		return fault.Wrap(fault.Internal, err, "rank %d cannot read a note from a rank of its host", s.comm.Rank)
	}
	switch p := s.pairWith(n.From); {
	case n.Hello != nil:
		p.theirs, p.theirBell = n.Hello, n.memory
	case n.Decision != nil:
		p.decisions = append(p.decisions, *n.Decision)
	case n.Want != nil:
		s.endOf(n.Want.seenFrom(n.From))
	case n.Offer != nil:
		s.endOf(n.Offer.Key.seenFrom(n.From)).offered = offered{n.Offer, n.memory}
	}
	return nil
}

// outbox sends the notes for one rank in order. Set.mu guards it.
type outbox struct {
	queue []outgoingNote // the first is on its way
}

type outgoingNote struct {
	text  []byte
	files []fork.File
}

// send does not wait. It takes over the file, if there is one.
func (s *Set) send(rank int, n note, file ...fork.File) {
	n.From = s.comm.Rank
	text, _ := json.Marshal(n) // it has no value that could be refused
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.outboxes == nil {
		s.outboxes = map[int]*outbox{}
	}
	if s.outboxes[rank] == nil {
		s.outboxes[rank] = new(outbox)
	}
	out := s.outboxes[rank]
	out.queue = append(out.queue, outgoingNote{text, file})
	if len(out.queue) == 1 {
		fault.Go(s.comm.Fail, func() { s.drain(rank, out) })
	}
}

func (s *Set) drain(rank int, out *outbox) {
	s.mu.Lock()
	for len(out.queue) > 0 {
		next := out.queue[0]
		s.mu.Unlock()
		if err := s.SendNote(rank, next.text, next.files...); err != nil {
			s.failUnlessDeparted(rank, err)
		}
		for _, file := range next.files {
			file.Close()
		}
		s.mu.Lock()
		out.queue, s.working = out.queue[1:], true
	}
	s.mu.Unlock()
	s.respond() // A connection may have been waiting for that.
}

// failUnlessDeparted leaves a rank that has gone to the monitor, which fails only the calls that need it, and names the cause.
func (s *Set) failUnlessDeparted(rank int, err error) {
	const catchUp = time.Second // for a departure to be reported
	for start := clock.Now(); !s.Departed(rank) && !s.comm.Aborted(); time.Sleep(5 * time.Millisecond) {
		if clock.Since(start) > catchUp {
			s.comm.Fail(err)
			return
		}
	}
}

// hasDelivered reports whether a rank has all the notes that were meant for it, or has gone.
func (s *Set) hasDelivered(rank int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.outboxes[rank] == nil || len(s.outboxes[rank].queue) == 0
}

// newSharedMemory returns zeroed memory, and a file for a note.
func newSharedMemory(bytes int) ([]byte, fork.File, error) {
	file, err := memfile.Create("goccl-connection", bytes)
	if err != nil {
		return nil, file, fault.Wrap(fault.System, err, "cannot make memory for a connection between GPUs")
	}
	memory, err := unix.Mmap(file.FD, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		file.Close()
		return nil, file, fault.Wrap(fault.System, err, "cannot map %d bytes for a connection between GPUs", bytes)
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // or a fork could move the pages from under the GPU
	return memory, file, nil
}
