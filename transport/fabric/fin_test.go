package fabric

import (
	"testing"
	"time"

	"goccl/internal/handshake"
	"goccl/transport"
	"goccl/transport/linktest"
)

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(start) > 20*time.Second {
			t.Fatal("it never happened that ", what)
		}
	}
}

func sendEmpty(link transport.Remote) {
	slot, _ := link.Reserve(0)
	link.Send(transport.Header{}, slot, 0)
}

// sendLarge does nothing if the link is full.
func sendLarge(link transport.Remote) {
	if slot, ok := link.Reserve(transport.SlotSize); ok {
		link.Send(transport.Header{}, slot, transport.SlotSize)
	}
}

// linked returns two endpoints and their link, on which the first has sent the second a frame.
func linked(t *testing.T) (a, b linktest.Endpoint, sender, receiver transport.Remote) {
	a, b = linktest.NewEndpoint(t, open), linktest.NewEndpoint(t, open)
	_, sender = a.Reach(t, b, handshake.Secret{1})
	_, receiver = b.Reach(t, a, handshake.Secret{1})
	sendEmpty(sender)
	eventually(t, "the first frame arrived", func() bool { return receiver.Receive(new(transport.Frame)) })
	eventually(t, "the first frame left", func() bool { return sender.Pending() == 0 })
	return a, b, sender, receiver
}

func TestFINAcknowledgesOnlyWhatArrived(t *testing.T) {
	_, b, sender, receiver := linked(t)
	sendEmpty(sender) // which arrives, but is not received
	// An adapter can acknowledge a frame before it reports that.
	eventually(t, "the second frame arrived", func() bool {
		l := receiver.(*link)
		defer l.lock()()
		l.network.progressSafely()
		return l.inbox[1].Addr != nil
	})
	eventually(t, "the second frame left", func() bool { return sender.Pending() == 0 })
	b.Close()
	l := sender.(*link)
	eventually(t, "the FIN came", func() bool {
		defer l.lock()()
		return l.closing.arrived
	})
	defer l.lock()()
	if l.closing.delivered != 2 {
		t.Errorf("it acknowledges %d frames", l.closing.delivered)
	}
}

func TestFramesThatAFINLeavesOutStayPending(t *testing.T) {
	l := &link{network: new(Network), numbered: 7, inFlight: 4, unfinished: []uint32{3, 4, 5, 6}}
	l.finArrived(5)
	if got := l.Pending(); got != 2 {
		t.Errorf("%d frames are pending", got)
	}
}
