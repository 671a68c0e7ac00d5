package shm

import (
	"bytes"
	"testing"
	"time"
	"unsafe"

	"goccl/internal/sharedmem"
	"goccl/transport"
)

const tile = 64 << 10

// referred sends a reference to the first half of some shared memory, with the second as the place for its answer.
func referred(t *testing.T) (sender, receiver transport.Direct, memory []byte, sent, received transport.Slot) {
	a, b := link2(t, open(t), open(t))
	sender, receiver = a.(transport.Direct), b.(transport.Direct)
	addr, err := sharedmem.Alloc(2 * tile)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { sharedmem.Free(addr) })
	memory = unsafe.Slice((*byte)(addr), 2*tile)
	copy(memory, bytes.Repeat([]byte{1}, 2*tile))
	var f transport.Frame
	for copies := 0; ; copies++ { // The receiver maps more of the heap as copies come.
		var ok bool
		sent, ok = sender.Refer(addr, unsafe.Add(addr, tile), tile)
		if ok && sender.(*link).answers[0] != nil {
			break
		}
		if ok {
			sender.Release(sent)
		}
		slot, _ := sender.Reserve(tile)
		sender.Send(transport.Header{}, slot, tile)
		if !receiver.Receive(&f) || receiver.IsReference(f.Slot) || copies > 2 {
			t.Fatal("the receiver does not map the heap")
		}
		receiver.Release(f.Slot)
	}
	sender.Send(transport.Header{7}, sent, tile)
	if !receiver.Receive(&f) || f.Header[0] != 7 || f.Len != tile || !receiver.IsReference(f.Slot) || !receiver.WantsAnswer(f.Slot) {
		t.Fatalf("got %v", f)
	}
	return sender, receiver, memory, sent, f.Slot
}

func TestAReferenceIsReadAndAnsweredInPlace(t *testing.T) {
	sender, receiver, memory, sent, received := referred(t)
	memory[5] = 3
	copy(unsafe.Slice((*byte)(receiver.BeginAnswer(received)), tile), unsafe.Slice((*byte)(received.Addr), tile))
	if sender.Returned(sent) || !receiver.Return(received) || !sender.Returned(sent) || memory[tile+5] != 3 {
		t.Error("the answer did not come back")
	}
}

func TestARecalledReferenceIsNotAnswered(t *testing.T) {
	sender, receiver, memory, sent, received := referred(t)
	sender.Recall(sent)
	if next, ok := sender.Refer(unsafe.Pointer(&memory[0]), nil, tile); !ok || next.ID == sent.ID {
		t.Error("the next reference is the one that the peer still has")
	}
	if receiver.BeginAnswer(received) != nil || receiver.Return(received) {
		t.Error("the receiver takes it for intact")
	}
}

// As when the peer is stopped in the middle of its answer, and is continued after the call has been given up.
func TestALateAnswerDoesNotReachTheSender(t *testing.T) {
	sender, receiver, memory, sent, received := referred(t)
	answer := unsafe.Slice((*byte)(receiver.BeginAnswer(received)), tile)
	sender.Recall(sent)
	clear(answer)
	if receiver.Return(received) || bytes.Count(memory, []byte{1}) != len(memory) {
		t.Error("the answer has counted")
	}
}

func TestTheHeapOfAPeerThatHasGoneIsUnmappedOnceItHasBeenRead(t *testing.T) {
	sender, receiver, memory, _, received := referred(t)
	late, _ := sender.Refer(unsafe.Pointer(&memory[0]), nil, tile)
	sender.Send(transport.Header{}, late, tile)
	l := receiver.(*link)
	sender.(*link).endpoint.page.closed.Store(true)
	sender.(*link).endpoint.watcher.stop()
	for deadline := time.Now().Add(30 * time.Second); !l.peerGone.Load() && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	if *(*byte)(received.Addr) != 1 || !receiver.Return(received) || l.heapUsers.Load() != 0 {
		t.Errorf("the heap has %d users", l.heapUsers.Load())
	}
	var f transport.Frame
	if !receiver.Receive(&f) || bytes.Count(unsafe.Slice((*byte)(f.Payload()), f.Len), []byte{1}) == tile || receiver.Return(f.Slot) {
		t.Error("a later reference counts")
	}
}
