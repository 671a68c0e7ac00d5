package thread

import (
	"runtime"
	"testing"
	"time"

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

func TestOnlyAThreadThatWaitsForAnotherIsParked(t *testing.T) {
	release, wake := make(chan struct{}), make(chan struct{})
	defer close(release)
	waiter := start(t, func() {
		<-wake
		wake <- struct{}{}
		<-release
	})
	var pipe [2]int
	if err := unix.Pipe(pipe[:]); err != nil {
		t.Fatal(err)
	}
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	reader := start(t, func() { _, _ = unix.Read(pipe[0], make([]byte, 1)) })

	var o Observer
	const long = 300 * time.Millisecond
	for deadline := time.Now().Add(time.Minute); o.ParkedFor(waiter) < long || o.ParkedFor(reader) > 0; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the waiter is parked for %v, and the reader for %v", o.ParkedFor(waiter), o.ParkedFor(reader))
		}
	}
	wake <- struct{}{}
	<-wake
	if parked := o.ParkedFor(waiter); parked > 0 {
		t.Errorf("a thread that has just run is parked for %v", parked)
	}
}
