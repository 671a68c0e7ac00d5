package thread

/*
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

// The model keeps the loader from allocating on first use, which it must not do on a goroutine's stack.
static __thread int32_t cached_id __attribute__((tls_model("initial-exec")));

static int32_t current_id(void) {
  if (cached_id == 0) cached_id = (int32_t)syscall(SYS_gettid);
  return cached_id;
}

static void store_current_id(void* id) { *(int32_t*)id = current_id(); }
static void* store_current_id_address(void) { return (void*)store_current_id; }
*/
import "C"

import (
	"encoding/binary"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/core/internal/reduce/shortcall"
	"goccl/internal/clock"
)

// Known reports whether the core is a C library, whose callers are threads. In a Go program they are goroutines, which move from
// thread to thread, so nothing in this package says anything about them.
var Known = isLibrary()

func isLibrary() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-buildmode", Value: "c-shared"})
}

var storeCurrentID = C.store_current_id_address()

// Current returns the kernel's id of the calling thread. Only a thread's first call asks the kernel.
func Current() (id int32) {
	if !shortcall.Available {
		return int32(C.current_id())
	}
	shortcall.Call(storeCurrentID, unsafe.Pointer(&id))
	return id
}

// Main returns the id of the process's first thread.
func Main() int32 { return int32(os.Getpid()) }

// Exists reports whether this process has the thread.
func Exists(id int32) bool { return id > 0 && unix.Tgkill(os.Getpid(), int(id), 0) == nil }

// Observer finds threads that are parked: asleep with no timeout on a condition variable or the like, as in the wait for one of
// torch's futures. Its zero value is ready. It is not safe for concurrent use.
type Observer struct {
	parked map[int32]observation
}

// observation is when a thread was first seen in its present wait.
type observation struct {
	switches string // its counts of context switches, which change whenever it runs
	at       clock.Time
}

// ParkedFor returns how long the thread has been seen parked without waking once. That is zero for one that computes, sleeps,
// polls or does I/O, and where /proc does not tell. It is zero too for one that waits on a POSIX semaphore, as Python's locks,
// queues, joins and pools all do.
func (o *Observer) ParkedFor(id int32) time.Duration {
	switches, parked := futexWait(id)
	if !parked {
		delete(o.parked, id)
		return 0
	}
	before, seen := o.parked[id]
	if seen && before.switches == switches {
		return clock.Since(before.at)
	}
	if o.parked == nil {
		o.parked = map[int32]observation{}
	}
	for other := range o.parked {
		if !Exists(other) {
			delete(o.parked, other)
		}
	}
	o.parked[id] = observation{switches, clock.Now()}
	return 0
}

func futexWait(id int32) (switches string, waits bool) {
	directory := fmt.Sprintf("/proc/self/task/%d/", id)
	call, err := os.ReadFile(directory + "syscall")
	if err != nil || !parks(string(call)) {
		return "", false
	}
	status, err := os.ReadFile(directory + "status")
	if err != nil {
		return "", false
	}
	for line := range strings.Lines(string(status)) {
		if strings.Contains(line, "ctxt_switches:") {
			switches += line
		}
	}
	return switches, switches != ""
}

// parks reports whether a line of /proc/PID/syscall is a futex wait that only another thread of this process can end, and that is
// not on a semaphore.
func parks(call string) bool {
	const futexPrivateFlag = 128
	var number, address, operation, value, timeout uint64
	_, err := fmt.Sscan(call, &number, &address, &operation, &value, &timeout)
	if err != nil || number != unix.SYS_FUTEX || operation&futexPrivateFlag == 0 || timeout != 0 {
		return false
	}
	return !mayBeSemaphore(address)
}

// mayBeSemaphore tells from a futex's memory. glibc's semaphore is an aligned pair of words: the futex, and then the count of its
// waiters. In a condition variable that has never been signalled, the word after the futex is zero.
func mayBeSemaphore(futex uint64) bool {
	if futex%8 != 0 {
		return false
	}
	// The owner may free the memory at any time, so the kernel reads it.
	memory, err := os.Open("/proc/self/mem")
	if err != nil {
		return true
	}
	defer memory.Close()
	var waiters [4]byte
	_, err = memory.ReadAt(waiters[:], int64(futex)+4)
	return err != nil || binary.NativeEndian.Uint32(waiters[:]) != 0
}
