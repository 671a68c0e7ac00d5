package shm

/*
#include <linux/futex.h>
#include <pthread.h>

static int hold(pthread_mutex_t *mutex) {
	pthread_mutexattr_t attributes;
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	int failed = pthread_mutex_init(mutex, &attributes);
	pthread_mutexattr_destroy(&attributes);
	return failed ? failed : pthread_mutex_lock(mutex);
}

// Reads the kernel's mark, where trying the lock would erase it for other peers.
static int orphaned(pthread_mutex_t *mutex) {
	return __atomic_load_n(&mutex->__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_OWNER_DIED;
}
*/
import "C"

import (
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// home is the page that an endpoint shows to all its peers.
type home struct {
	bell   bell
	_      [lineSize - unsafe.Sizeof(bell{})]byte
	closed atomic.Bool

	// The kernel marks a robust mutex as soon as its owner starts to die. Sockets close only after the process's
	// memory is freed, which takes a large trainer seconds.
	lifeline C.pthread_mutex_t
}

const homeSize = int(unsafe.Sizeof(home{}))

// word is the lifeline as a futex.
func (h *home) word() *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&h.lifeline)) }

// hold locks the lifeline to the calling thread. Where the system has no robust mutexes, peers simply never see it break.
func (h *home) hold() (release func()) {
	if C.hold(&h.lifeline) != 0 {
		return func() {}
	}
	h.word().Or(C.FUTEX_WAITERS) // or the kernel would wake nobody
	return func() { C.pthread_mutex_unlock(&h.lifeline) }
}

func (h *home) dead() bool { return C.orphaned(&h.lifeline) != 0 }

// bell is a futex shared between processes. Its low bit says that somebody is armed; ringing adds one.
type bell struct{ word atomic.Uint32 }

const futexWait, futexWake = 0, 1

func (b *bell) Arm() uint32 { return b.word.Or(1) | 1 }

func (b *bell) Wait(ticket uint32, limit time.Duration) {
	timeout := unix.NsecToTimespec(max(limit, 0).Nanoseconds())
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&b.word)), futexWait, uintptr(ticket),
		uintptr(unsafe.Pointer(&timeout)), 0, 0)
}

func (b *bell) Ring() {
	if word := b.word.Load(); word&1 != 0 {
		b.wake(word)
	}
}

func (b *bell) wake(word uint32) {
	if b.word.CompareAndSwap(word, word+1) {
		wakeAll(&b.word)
	}
}

func wakeAll(word *atomic.Uint32) {
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, math.MaxInt32)
}
