package linktest

import (
	"bytes"
	"math/rand/v2"
	"sync"
	"testing"
	"time"
	"unsafe"

	"goccl/transport"
)

// End is one end of a link, with the doorbell that it rings.
type End struct {
	transport.Link
	Doorbell transport.Doorbell
	Network  transport.Network // if the link is a Remote
}

// waitLimit bounds a wait that a working link ends at once.
const waitLimit = 30 * time.Second

// Run tests links from connect, which arranges its own clean-up.
func Run(t *testing.T, connect func(t *testing.T) (a, b End)) {
	for name, test := range map[string]func(t *testing.T, a, b End){
		"frames arrive whole and in order":    framesArrive,
		"it is bounded, and room returns":     roomReturns,
		"a slot can carry its answer":         answerInPlace,
		"held slots stop neither direction":   heldSlots,
		"an unused reservation costs nothing": unusedReservations,
	} {
		t.Run(name, func(t *testing.T) {
			a, b := connect(t)
			test(t, a, b)
		})
	}
}

var sizes = []int{0, 1, transport.InlineSize, transport.InlineSize + 1, 5000, 8 << 10, 8<<10 + 1, transport.SlotSize}

func view(addr unsafe.Pointer, n int) []byte { return unsafe.Slice((*byte)(addr), n) }

func pattern(number uint64, n int) []byte {
	return bytes.Repeat([]byte{byte(number), byte(number >> 8), byte(n)}, n/3+1)[:n]
}

// await sleeps on the doorbell alone, so a link that forgets to ring it fails.
func (e End) await(t *testing.T, ready func() bool) bool {
	for deadline := time.Now().Add(waitLimit); ; {
		token := e.Doorbell.Arm()
		if ready() {
			return true
		}
		if e.Network != nil {
			e.Network.Watch()
		}
		e.Doorbell.Wait(token, time.Until(deadline))
		if !time.Now().Before(deadline) {
			t.Error("the link stopped, or did not ring")
			return false
		}
	}
}

// Send holds nothing back.
func (e End) Send(h transport.Header, s transport.Slot, n int) {
	e.Link.Send(h, s, n)
	if e.Network != nil {
		e.Link.(transport.Remote).Flush()
	}
}

func (e End) trySend(number uint64, n int) bool {
	if link, lends := e.Link.(transport.ZeroCopy); lends && number%3 == 1 {
		defer link.Flush()
		return link.Lend(transport.Header{number, ^number, 7}, unsafe.Pointer(unsafe.SliceData(pattern(number, n))), n)
	}
	slot, ok := e.Reserve(n)
	if remote, isRemote := e.Link.(transport.Remote); ok && isRemote && number%3 == 0 {
		data := pattern(number, n)
		remote.SendFrom(transport.Header{number, ^number, 7}, slot, unsafe.Pointer(unsafe.SliceData(data)), n)
		clear(data)
		remote.Flush()
	} else if ok {
		copy(view(slot.Addr, n), pattern(number, n))
		e.Send(transport.Header{number, ^number, 7}, slot, n)
	}
	return ok
}

func (e End) send(t *testing.T, number uint64, n int) {
	e.await(t, func() bool { return e.trySend(number, n) })
}

// sendLast is for an end that expects no frames. Its link's room may return only with the acknowledgements that Receive finds.
func (e End) sendLast(t *testing.T, number uint64, n int) {
	e.await(t, func() bool { return !e.Receive(new(transport.Frame)) && e.trySend(number, n) })
}

func verify(t *testing.T, f *transport.Frame, number uint64, n int) {
	if f.Header != (transport.Header{number, ^number, 7}) || !bytes.Equal(view(f.Payload(), f.Len), pattern(number, n)) {
		t.Errorf("frame %d of %d bytes came as %v, with %d", number, n, f.Header, f.Len)
	}
}

func (e End) receive(t *testing.T, number uint64, n int) *transport.Frame {
	f := new(transport.Frame)
	if e.await(t, func() bool { return e.Receive(f) }) {
		verify(t, f, number, n)
	}
	return f
}

func (e End) release(f *transport.Frame) {
	if f.Len > transport.InlineSize {
		e.Release(f.Slot)
	}
}

// Both ends send at once, and release what they receive late and out of order.
func framesArrive(t *testing.T, a, b End) {
	const frames = 3000
	size := func(number uint64) int { return sizes[rand.NewPCG(number, 0).Uint64()%uint64(len(sizes))] }
	var ends sync.WaitGroup
	for seed, e := range []End{a, b} {
		ends.Go(func() {
			rng := rand.New(rand.NewPCG(uint64(seed), 1))
			var held [transport.MayHold]transport.Frame
			for sent, received := uint64(0), uint64(0); (sent < frames || received < frames) && !t.Failed(); {
				e.await(t, func() (moved bool) {
					for burst := 1 + rng.IntN(20); burst > 0 && sent < frames && e.trySend(sent, size(sent)); burst-- {
						sent, moved = sent+1, true
					}
					var f transport.Frame
					if !e.Receive(&f) {
						return moved
					}
					verify(t, &f, received, size(received))
					received++
					old := &held[rng.IntN(len(held))]
					e.release(old)
					*old = f
					return true
				})
			}
		})
	}
	ends.Wait()
}

func roomReturns(t *testing.T, a, b End) {
	const unbounded = 1 << 21
	for _, n := range sizes {
		var sent uint64
		for ; a.trySend(sent, n); sent++ {
			if sent == unbounded {
				t.Fatalf("frames of %d bytes never fill the link", n)
			}
		}
		var sender sync.WaitGroup
		sender.Go(func() { a.sendLast(t, sent, n) })
		for number := range sent + 1 {
			b.release(b.receive(t, number, n))
		}
		sender.Wait()
	}
}

func answerInPlace(t *testing.T, a, b End) {
	for number := range uint64(100) {
		n := sizes[3+number%5]
		a.send(t, number, n)
		f := b.receive(t, number, n)
		copy(view(f.Payload(), n), pattern(number+1, n))
		b.Send(transport.Header{number + 1, ^(number + 1), 7}, f.Slot, n)
		a.release(a.receive(t, number+1, n))
	}
}

func heldSlots(t *testing.T, a, b End) {
	const n = transport.SlotSize
	for number := range uint64(transport.MayHold) {
		a.send(t, number, n)
		b.send(t, number, n)
		a.receive(t, number, n)
		b.receive(t, number, n)
	}
	for _, ends := range [][2]End{{a, b}, {b, a}, {a, b}} {
		for number := uint64(0); number < 30 && !t.Failed(); number++ {
			ends[0].send(t, number, n)
			ends[1].release(ends[1].receive(t, number, n))
		}
	}
}

func unusedReservations(t *testing.T, a, b End) {
	for i := range 1000 {
		slot, ok := a.Reserve(sizes[i%len(sizes)])
		if !ok {
			t.Fatalf("reservation %d failed", i)
		}
		a.Release(slot)
	}
	a.send(t, 1, 100)
	b.receive(t, 1, 100)
}
