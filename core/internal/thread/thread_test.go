package thread

import (
	"runtime"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// start runs f on a thread of its own, which ends with it.
func start(t *testing.T, f func()) int32 {
	ids := make(chan int32)
	go func() {
		runtime.LockOSThread()
		if id := Current(); int(id) != unix.Gettid() || Current() != id {
			t.Errorf("thread %d takes itself for %d", unix.Gettid(), id)
		}
		ids <- Current()
		f()
	}()
	return <-ids
}

// futexWaiter starts a thread that waits on the first of two words. wake makes it run once and wait again.
func futexWaiter(t *testing.T, flags uintptr, timeout *unix.Timespec, nextWord uint32) (id int32, wake func()) {
	const futexWait, futexWake = 0, 1
	words := new(atomic.Uint64)
	words.Store(uint64(nextWord) << 32)
	var wakes atomic.Int32
	futex := func(operation, value uintptr) {
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(words)), operation|flags, value, uintptr(unsafe.Pointer(timeout)), 0, 0)
	}
	id = start(t, func() {
		for uint32(words.Load()) == 0 {
			futex(futexWait, 0)
			wakes.Add(1)
		}
	})
	t.Cleanup(func() {
		words.Store(1)
		futex(futexWake, 1)
	})
	return id, func() {
		for before := wakes.Load(); wakes.Load() == before; time.Sleep(time.Millisecond) {
			futex(futexWake, 1)
		}
	}
}

func TestOnlyAThreadOnAConditionVariableIsParked(t *testing.T) {
	const private = 128
	waiter, wake := futexWaiter(t, private, nil, 0)
	others := map[string]int32{}
	others["on a semaphore"], _ = futexWaiter(t, private, nil, 1)
	others["with a timeout"], _ = futexWaiter(t, private, &unix.Timespec{Sec: 3600}, 0)
	others["for another process"], _ = futexWaiter(t, 0, nil, 0)
	var pipe [2]int
	if err := unix.Pipe(pipe[:]); err != nil {
		t.Fatal(err)
	}
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	others["for input"] = start(t, func() { _, _ = unix.Read(pipe[0], make([]byte, 1)) })

	var o Observer
	const long = 300 * time.Millisecond
	for deadline := time.Now().Add(time.Minute); o.ParkedFor(waiter) < long; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the waiter is parked for %v", o.ParkedFor(waiter))
		}
		for _, id := range others {
			o.ParkedFor(id)
		}
	}
	for how, id := range others {
		if parked := o.ParkedFor(id); parked > 0 {
			t.Errorf("a thread that waits %s is parked for %v", how, parked)
		}
	}
	wake()
	if parked := o.ParkedFor(waiter); parked > 0 {
		t.Errorf("a thread that has just run is parked for %v", parked)
	}
}
