package fork

/*
#include <pthread.h>
#include <stdint.h>
#include <unistd.h>

// Linux's default ceiling on descriptors. Untouched pages of the bitmap cost nothing.
enum { limit = 1 << 20 };
static uint64_t owned[limit / 64];

static void closeOwned(void) {
	for (int word = 0; word < limit / 64; word++) {
		for (; owned[word] != 0; owned[word] &= owned[word] - 1) close(word * 64 + __builtin_ctzll(owned[word]));
	}
}

static uint64_t forks;
static void countFork(void) { __atomic_fetch_add(&forks, 1, __ATOMIC_SEQ_CST); }
static uint64_t forkCount(void) { return __atomic_load_n(&forks, __ATOMIC_SEQ_CST); }

// A fork counts both before and after, so that one which is under way when the count is read shows too.
static void install(void) { pthread_atfork(countFork, countFork, closeOwned); }

static void mark(int fd, int ours) {
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	if (fd < 0 || fd >= limit) return;
	pthread_once(&once, install);
	uint64_t bit = (uint64_t)1 << fd % 64;
	if (ours) {
		__atomic_fetch_or(&owned[fd / 64], bit, __ATOMIC_SEQ_CST);
	} else {
		__atomic_fetch_and(&owned[fd / 64], ~bit, __ATOMIC_SEQ_CST);
	}
}
*/
import "C"

import (
	"net"
	"sync"
	"syscall"
)

// Own has forked children close fd. Call disown before closing it, or a child could close the next file to get that
// number. Further calls of disown do nothing.
func Own(fd int) (disown func()) {
	C.mark(C.int(fd), 1)
	return sync.OnceFunc(func() { C.mark(C.int(fd), 0) })
}

// Count changes with each fork of the process, from the first call of Own.
func Count() uint64 { return uint64(C.forkCount()) }

// OwnSocket is Own for a connection or a listener.
func OwnSocket(socket any) (disown func()) {
	disown = func() {}
	if conn, ok := socket.(syscall.Conn); ok {
		if raw, err := conn.SyscallConn(); err == nil {
			// Control fails only on a closed socket, which needs no owner.
			_ = raw.Control(func(fd uintptr) { disown = Own(int(fd)) })
		}
	}
	return disown
}

type conn struct {
	net.Conn
	disown func()
}

func (c conn) Close() error {
	c.disown()
	return c.Conn.Close()
}

// Conn returns c, owned until it is closed.
func Conn(c net.Conn) net.Conn { return conn{c, OwnSocket(c)} }

// Disown undoes Conn, and leaves the connection open.
func Disown(c net.Conn) { c.(conn).disown() }

// File is a descriptor that forked children do not keep.
type File struct {
	FD     int
	disown func()
}

// Adopt takes over a descriptor.
func Adopt(fd int) File {
	syscall.CloseOnExec(fd)
	return File{fd, Own(fd)}
}

// Close must be called once. On the zero value it does nothing.
func (f File) Close() {
	if f.disown != nil {
		f.disown()
		_ = syscall.Close(f.FD)
	}
}
