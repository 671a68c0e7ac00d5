package shm

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// watcher is the thread that holds an endpoint's liveness mutex. Meanwhile it sleeps on its peers' liveness mutexes, if the
// kernel has futex_waitv (Linux 5.16), and so learns of a death at once without polling.
type watcher struct {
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

func (s *watcher) notify(change uint32) {
	s.changes.Add(change)
	wakeAll(&s.changes)
}

// peersChanged makes the watcher list the peers again. It adds 2, so that changes stays even.
func (s *watcher) peersChanged() { s.notify(2) }

func (e *Endpoint) startWatcher(onDeath func()) {
	s, holding := &e.watcher, make(chan struct{})
	s.onDeath, s.ended = onDeath, make(chan struct{})
	go func() {
		defer close(s.ended)
		defer func() { _ = recover() }() // deaths then show when sockets close
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer e.page.hold()()
		close(holding)
		for seen := s.changes.Load(); seen%2 == 0; seen = s.changes.Load() {
			waiters, died := e.livePeers(waiter{value: uint64(seen), address: uintptr(unsafe.Pointer(&s.changes)), flags: futex32})
			if died {
				s.onDeath()
			}
			_, _, errno := unix.Syscall6(unix.SYS_FUTEX_WAITV, uintptr(unsafe.Pointer(&waiters[0])), uintptr(len(waiters)), 0, 0, 0, 0)
			// On a kernel without futex_waitv, wait only for a change or the close.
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

// livePeers returns first, followed by the liveness futex of each peer that is alive. It also reports whether a peer has died
// since the last call.
func (e *Endpoint) livePeers(first waiter) (waiters []waiter, died bool) {
	waiters = []waiter{first}
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, l := range e.links {
		if l == nil || l.peer == e.page || l.deathReported {
			continue
		}
		word := l.peer.word()
		if value, dead := word.Load(), l.Dead(); dead || value == 0 && l.peer.closed.Load() {
			l.deathReported, died = true, died || dead
			l.forgetHeap()
			wakeAll(word) // the kernel wakes only one
		} else if value != 0 && len(waiters) < maxWaiters {
			waiters = append(waiters, waiter{value: uint64(value), address: uintptr(unsafe.Pointer(word)), flags: futex32})
		}
	}
	return waiters, died
}

func (s *watcher) stop() {
	s.notify(1)
	<-s.ended
}
