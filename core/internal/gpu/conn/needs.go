package conn

// This file says what the host knows of the ranks for which kernels wait, and of those that share this rank's GPU.

import (
	"sync/atomic"

	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/rounds"
)

// question asks the kernels whether they still wait for a rank that has gone.
type question struct {
	number   uint32
	arrivals uint32 // of frames from that rank, when it was asked
}

// Needs reports whether a call cannot finish without a rank. If waited is set, its kernel has said that it waits for that rank, when
// it had seen the question with the given number.
//
// A rank that has gone may have done its part first. So it is needed only if the kernel says so after all of that has arrived. Needs
// asks the kernels, and a later call has their answer. It needs Comm.Mu, and no Session.
func (s *Set) Needs(rank int, waited bool, seen uint32) bool {
	if !s.Departed(rank) {
		return true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	var arrivals uint32
	if s.poller.proxies.Load() {
		arrivals = s.Proxy.Arrivals(rank)
	}
	q, asked := s.questions[rank]
	if asked && q.arrivals == arrivals {
		return waited && seen >= q.number
	}
	if s.questions == nil {
		s.questions = map[int]question{}
	}
	s.questions[rank] = question{s.Status.Question.Add(1), arrivals}
	rounds.WakerOf(s.comm.Device()).Ring(rounds.EveryNeed)
	return false
}

// sharers is what a GPU's communicators have learned of the other ranks on it.
type sharers struct{ process atomic.Bool }

// NoteGPU takes another rank's. It needs no lock.
func (s *Set) NoteGPU(rank int, gpu [16]byte) {
	switch d := s.comm.Device(); {
	case gpu != d.UUID || rank == s.comm.Rank:
	case s.comm.Local(rank):
		s.sharesWithThread.Store(true)
		d.Contended.Store(true)
	default:
		device.StateOf[sharers](d).process.Store(true)
	}
}

// Waiting says how this rank's calls should wait, as far as it knows who shares its GPU. It needs no lock.
//
// Another process on the GPU needs turns, which a spinning kernel would waste. Another rank of this process needs the driver's queues
// too, and a stream that waits can hold those up.
func (s *Set) Waiting() rounds.Waiting {
	switch {
	case s.sharesWithThread.Load() && (!s.Spins || s.OneQueue):
		return rounds.OnHost
	case device.StateOf[sharers](s.comm.Device()).process.Load() && !s.Spins:
		return rounds.InStream
	default:
		return rounds.InKernel
	}
}

// KnowsGPU reports whether Waiting takes a rank's GPU into account.
func (s *Set) KnowsGPU(rank int) bool {
	if s.IsNeighbour(rank) {
		return s.Pair(rank) != nil
	}
	gpu, known := s.Proxy.GPUOf(rank)
	if known {
		s.NoteGPU(rank, gpu)
	}
	return known
}
