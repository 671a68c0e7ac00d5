package shm

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// sentinel is the thread that holds an endpoint's lifeline. Meanwhile it sleeps on its peers' lifelines, if the kernel
// has futex_waitv (Linux 5.16), and so hears of a death at once without polling.
type sentinel struct {
	changes atomic.Uint32 // a futex; odd once the endpoint closes
	onDeath func()
	ended   chan struct{}
}

// waiter is a struct futex_waitv.
type waiter struct {
	value   uint64
	address uintptr
	flags   uint32
	_       uint32
}

const maxWaiters, futex32 = 128, 2

func (s *sentinel) tell(change uint32) {
	s.changes.Add(change)
	wakeAll(&s.changes)
}

func (s *sentinel) relist() { s.tell(2) }

func (e *Endpoint) startSentinel(onDeath func()) {
	s, holding := &e.sentinel, make(chan struct{})
	s.onDeath, s.ended = onDeath, make(chan struct{})
	go func() {
		defer close(s.ended)
		defer func() { _ = recover() }() // deaths then show when sockets close
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer e.home.hold()()
		close(holding)
		for seen := s.changes.Load(); seen%2 == 0; seen = s.changes.Load() {
			waiters, died := e.lifelines(waiter{value: uint64(seen), address: uintptr(unsafe.Pointer(&s.changes)), flags: futex32})
			if died {
				s.onDeath()
			}
			_, _, errno := unix.Syscall6(unix.SYS_FUTEX_WAITV, uintptr(unsafe.Pointer(&waiters[0])), uintptr(len(waiters)), 0, 0, 0, 0)
			if errno != 0 && errno != unix.EAGAIN && errno != unix.EINTR && errno != unix.EFAULT {
				_, _, _ = unix.Syscall6(unix.SYS_FUTEX, waiters[0].address, futexWait, uintptr(seen), 0, 0, 0)
			}
		}
	}()
	select {
	case <-holding:
	case <-s.ended:
	}
}

// lifelines lists the peers that are left, and says whether one has just died.
func (e *Endpoint) lifelines(first waiter) (waiters []waiter, died bool) {
	waiters = []waiter{first}
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, l := range e.links {
		if l == nil || l.peer == e.home || l.mourned {
			continue
		}
		word := l.peer.word()
		if value := word.Load(); l.Dead() {
			l.mourned, died = true, true
			wakeAll(word) // the kernel wakes only one
		} else if value != 0 && len(waiters) < maxWaiters {
			waiters = append(waiters, waiter{value: uint64(value), address: uintptr(unsafe.Pointer(word)), flags: futex32})
		}
	}
	return waiters, died
}

func (s *sentinel) stop() {
	s.tell(1)
	<-s.ended
}
