package shm

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"goccl/internal/handshake"
	"goccl/internal/memfile"
	"goccl/transport"
	"goccl/transport/linktest"
)

var secret = handshake.Secret{1}

func open(t *testing.T) *Endpoint {
	e, err := Open(func() {})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(e.Close)
	t.Cleanup(e.Admit(secret, 4096))
	return e
}

func link2(t *testing.T, a, b *Endpoint) (fromA, fromB transport.Link) {
	var errA, errB error
	var other sync.WaitGroup
	other.Go(func() { fromB, errB = b.Connect(t.Context(), a.Address(), secret) })
	fromA, errA = a.Connect(t.Context(), b.Address(), secret)
	other.Wait()
	if errA != nil || errB != nil {
		t.Fatal(errA, errB)
	}
	return fromA, fromB
}

func TestConformance(t *testing.T) {
	linktest.Run(t, func(t *testing.T) (linktest.End, linktest.End) {
		a, b := open(t), open(t)
		fromA, fromB := link2(t, a, b)
		// Start just short of the counters' end, so that every test crosses it.
		for _, l := range []*link{fromA.(*link), fromB.(*link)} {
			const start = math.MaxUint32 - ackEvery + 1
			l.sent, l.acked, l.received = start, start, start
			l.out.received.Store(start)
			for i := range l.out.cells {
				l.out.cells[i].sequence.Store(start)
			}
		}
		return linktest.End{Link: fromA, Doorbell: a.Doorbell()}, linktest.End{Link: fromB, Doorbell: b.Doorbell()}
	})
}

func TestTwoEndpointsHaveOneLink(t *testing.T) {
	a, b := open(t), open(t)
	first, _ := link2(t, a, b)
	first.Close()
	if again, _ := link2(t, a, b); again != first {
		t.Error("a second link was made")
	}
}

func TestAControlBlockIsShared(t *testing.T) {
	a, b := open(t), open(t)
	ours, _, err := a.ShareControlBlock(t.Context(), []Address{a.Address(), b.Address()}, secret, 4096)
	if err != nil {
		t.Fatal(err)
	}
	defer ours.Unmap()
	theirs, err := b.AwaitControlBlock(t.Context(), secret)
	if err != nil {
		t.Fatal(err)
	}
	defer theirs.Unmap()
	ours[4095] = 9
	if theirs[4095] != 9 {
		t.Error("the blocks differ")
	}
}

func TestANoteArrivesWithItsMemory(t *testing.T) {
	a, b := open(t), open(t)
	file, err := memfile.Create("note", 4096)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if _, err := unix.Pwrite(file.FD, []byte{9}, 4095); err != nil {
		t.Fatal(err)
	}
	arrived := make(chan string, 2)
	stop := b.ListenForNotes(secret, func(note []byte, memory Memory) {
		arrived <- fmt.Sprint(string(note), len(memory), bytes.Count(memory, []byte{9}))
		if memory != nil {
			memory.Unmap()
		}
	})
	err = errors.Join(a.SendNote(t.Context(), b.Address(), secret, []byte("a"), file), a.SendNote(t.Context(), b.Address(), secret, []byte("b")))
	if err != nil {
		t.Fatal(err)
	}
	if got := <-arrived + ", " + <-arrived; got != "a4096 1, b0 0" {
		t.Errorf("the notes are %q", got)
	}
	stop()
	if a.SendNote(t.Context(), b.Address(), secret, nil) == nil {
		t.Error("a note that nobody took was sent")
	}
}

func TestStrangersAreRefusedAndHarmless(t *testing.T) {
	a, b := open(t), open(t)
	for _, greeting := range []string{"", "GET / HTTP/1.1\r\n\r\n"} {
		conn, err := net.DialUnix("unix", nil, b.Address().socket())
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = conn.Close() }()
		_, _ = conn.Write([]byte(greeting))
	}
	_, _, err := a.ShareControlBlock(t.Context(), []Address{b.Address()}, handshake.Secret{2}, 4096)
	if !errors.Is(err, handshake.ErrRefused) {
		t.Errorf("a wrong secret gave %v", err)
	}
	link2(t, a, b)
}

const victimOf = "SHM_TEST_VICTIM_OF"

func TestMain(m *testing.M) {
	if peer, _ := hex.DecodeString(os.Getenv(victimOf)); len(peer) > 0 {
		e, _ := Open(func() {})
		e.Admit(secret, 0)
		_, _ = os.Stdout.Write(e.address[:])
		l, _ := e.Connect(context.Background(), Address(peer), secret)
		slot, _ := l.Reserve(0)
		l.Send(transport.Header{42}, slot, 0)
		_, _ = os.Stdout.Write([]byte{0})
		time.Sleep(time.Minute)
		return
	}
	m.Run()
}

func TestAKilledPeerIsDeadAndItsFramesRemain(t *testing.T) {
	e := open(t)
	victim := exec.CommandContext(t.Context(), os.Args[0])
	victim.Env = append(os.Environ(), victimOf+"="+hex.EncodeToString(e.address[:]))
	output, _ := victim.StdoutPipe()
	if err := victim.Start(); err != nil {
		t.Fatal(err)
	}
	var peer Address
	_, _ = output.Read(peer[:])
	l, err := e.Connect(t.Context(), peer, secret)
	if err != nil {
		t.Fatal(err)
	}
	_, _ = output.Read(make([]byte, 1))
	if l.Dead() {
		t.Error("dead while alive")
	}
	_, _ = victim.Process.Kill(), victim.Wait()
	for asked := range 3 {
		if !l.Dead() {
			t.Errorf("alive after it was killed, at question %d", asked)
		}
	}
	var f transport.Frame
	if !l.Receive(&f) || f.Header[0] != 42 {
		t.Error("its frame was lost")
	}
}
