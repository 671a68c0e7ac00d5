//go:build rdma

package fabric

// These tests need the adapters and cables of the guest that tests/rdma boots.

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"goccl/transport"
	"goccl/transport/linktest"
)

// impair has netem work on the packets that an endpoint's adapter sends. mend ends that, and drops the packets that netem holds.
func impair(t *testing.T, e linktest.Endpoint, how string) (mend func()) {
	adapter := domainSuffix.ReplaceAllString(e.Network.(*Network).offer.domain, "")
	tc := func(verb, rest string) {
		words := strings.Fields("qdisc " + verb + " dev " + strings.Replace(adapter, "rxe", "cable", 1) + " root " + rest)
		if output, err := exec.Command("tc", words...).CombinedOutput(); err != nil {
			t.Errorf("%v: %s", err, output)
		}
	}
	tc("replace", "netem "+how)
	mend = sync.OnceFunc(func() { tc("delete", "") })
	t.Cleanup(mend)
	return mend
}

func TestAdaptersLastAcknowledgementIsLost(t *testing.T) {
	a, b, sender, receiver := linked(t)
	mend := impair(t, b, "loss 100%")
	sendEmpty(sender)
	eventually(t, "the last frame arrived", func() bool { return receiver.Receive(new(transport.Frame)) })
	time.Sleep(100 * time.Millisecond)
	if sender.Pending() != 1 {
		t.Fatal("the acknowledgement was not lost")
	}
	unlock := sender.(*link).lock() // so that rxd does not send the frame again before the receiver has gone
	mend()
	b.Close()
	unlock()
	eventually(t, "the last frame left", func() bool { return sender.Pending() == 0 })
	a.Close()
}

func TestAdaptersCloseThoughThePeerIsSilent(t *testing.T) {
	a, b, sender, _ := linked(t)
	impair(t, b, "loss 100%")
	sendEmpty(sender)
	a.Close()
}

// forgetTokens makes a link's endpoint close with no FIN, as that of a killed process does.
func forgetTokens(remote transport.Remote) {
	l := remote.(*link)
	defer l.lock()()
	l.issued, l.held = token{}, token{}
}

func TestAdaptersCloseWithFramesUnread(t *testing.T) {
	_, b, sender, receiver := linked(t)
	n := b.Network.(*Network)
	forgetTokens(receiver)
	n.mu.Lock()
	n.closed = true
	n.mu.Unlock()
	n.wake()
	<-n.stopped
	sendEmpty(sender)
	time.Sleep(100 * time.Millisecond)
	n.release()
	n.stopped = nil // which leaves nothing for Close to do
}

func TestAdaptersCloseWhileThePeerSends(t *testing.T) {
	for round := range 10 {
		a, b, sender, receiver := linked(t)
		for start := time.Now(); time.Since(start) < time.Duration(round)*10*time.Millisecond; {
			sendLarge(sender)
			if f := new(transport.Frame); receiver.Receive(f) {
				receiver.Release(f.Slot)
			}
		}
		b.Close()
		a.Close()
	}
}

// The sender's cable is so slow that most of the frame is lost as the sender goes. The receiver's provider must still return.
func TestAdaptersPeerGoesInTheMiddleOfAFrame(t *testing.T) {
	for _, size := range []int{100 << 10, transport.SlotSize} {
		a, _, sender, receiver := linked(t)
		mend := impair(t, a, "rate 500kbit")
		slot, _ := sender.Reserve(size)
		sender.Send(transport.Header{}, slot, size)
		time.Sleep(500 * time.Millisecond)
		forgetTokens(sender)
		mend()
		a.Close()
		for range 100 {
			receiver.Receive(new(transport.Frame))
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// Closing would wait for the thread that serves such a port, and so for any client of it.
func TestAdaptersOpenNoTCPPort(t *testing.T) {
	linktest.NewEndpoint(t, open)
	for _, path := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		table, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		for line := range strings.Lines(string(table)) {
			const listening = "0A"
			if fields := strings.Fields(line); fields[3] == listening {
				t.Error("something listens at ", fields[1])
			}
		}
	}
}

func TestAdaptersLeaveLibcUnchanged(t *testing.T) {
	linktest.NewEndpoint(t, open)
	read := func(path string) []byte {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return text
	}
	compared := 0
	for line := range strings.Lines(string(read("/proc/self/maps"))) {
		var start, end, offset uintptr
		var access, skipped, path string
		_, _ = fmt.Sscanf(line, "%x-%x %s %x %s %s %s", &start, &end, &access, &offset, &skipped, &skipped, &path)
		if strings.Contains(access, "x") && strings.HasSuffix(path, "/libc.so.6") {
			compared++
			if !bytes.HasPrefix(read(path)[offset:], unsafe.Slice((*byte)(unsafe.Pointer(start)), end-start)) {
				t.Error("its code has been rewritten: ", line)
			}
		}
	}
	if compared == 0 {
		t.Error("libc was not found")
	}
}
