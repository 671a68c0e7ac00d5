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

// endpointPage is the shared memory that an endpoint shows to all its peers.
type endpointPage struct {
	doorbell doorbell
	_        [lineSize - unsafe.Sizeof(doorbell{})]byte
	closed   atomic.Bool

	// liveness is a robust mutex that the endpoint holds while it lives. The kernel marks it as soon as its owner starts to
	// die. Sockets close only after the process's memory is freed, which takes a large trainer seconds.
	liveness C.pthread_mutex_t
}

const pageSize = int(unsafe.Sizeof(endpointPage{}))

// word is the liveness mutex as a futex.
func (p *endpointPage) word() *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&p.liveness)) }

// hold locks the liveness mutex on the calling thread. Where the system has no robust mutexes it does nothing, and peers learn
// of a death from the sockets.
func (p *endpointPage) hold() (release func()) {
	if C.hold(&p.liveness) != 0 {
		return func() {}
	}
	p.word().Or(C.FUTEX_WAITERS) // or the kernel would wake nobody
	return func() { C.pthread_mutex_unlock(&p.liveness) }
}

func (p *endpointPage) dead() bool { return C.orphaned(&p.liveness) != 0 }

// doorbell is a futex shared between processes. Its low bit says that somebody is armed. Ringing adds one, which clears that
// bit.
type doorbell struct{ word atomic.Uint32 }

const futexWait, futexWake = 0, 1

func (b *doorbell) Arm() uint32 { return b.word.Or(1) | 1 }

func (b *doorbell) Wait(token uint32, limit time.Duration) {
	timeout := unix.NsecToTimespec(max(limit, 0).Nanoseconds())
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&b.word)), futexWait, uintptr(token),
		uintptr(unsafe.Pointer(&timeout)), 0, 0)
}

func (b *doorbell) Ring() {
	if word := b.word.Load(); word&1 != 0 {
		b.wake(word)
	}
}

func (b *doorbell) wake(word uint32) {
	if b.word.CompareAndSwap(word, word+1) {
		wakeAll(&b.word)
	}
}

func wakeAll(word *atomic.Uint32) {
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, math.MaxInt32)
}
