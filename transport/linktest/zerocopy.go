package linktest

import (
	"testing"
	"unsafe"

	"goccl/internal/handshake"
	"goccl/transport"
)

func zeroCopy(t *testing.T, link transport.Remote) transport.ZeroCopy {
	direct, ok := link.(transport.ZeroCopy)
	if !ok {
		t.Skip("the link copies")
	}
	return direct
}

// The receiver reads nothing until the link is full, so the recall finds some frames unsent and one half sent.
func recalledMemory(t *testing.T, a, b Endpoint) {
	const n = transport.SlotSize
	from, sender := a.Reach(t, b, handshake.Secret{1})
	to, _ := b.Reach(t, a, handshake.Secret{1})
	link := zeroCopy(t, sender)
	from.send(t, 0, 1)
	to.receive(t, 0, 1)
	var lent [][]byte
	for room := true; room; {
		number := uint64(len(lent))
		data := pattern(number, n)
		room = link.Lend(transport.Header{number, ^number, 7}, unsafe.Pointer(&data[0]), n)
		if room {
			lent = append(lent, data)
		}
	}
	link.Recall()
	for _, data := range lent {
		clear(data)
	}
	for number := range uint64(len(lent)) {
		to.release(to.receive(t, number, n))
	}
}

func placedPayloads(t *testing.T, a, b Endpoint) {
	const n = transport.SlotSize
	from, _ := a.Reach(t, b, handshake.Secret{1})
	to, receiver := b.Reach(t, a, handshake.Secret{1})
	place := unsafe.Pointer(&make([]byte, n)[0])
	zeroCopy(t, receiver).SetPlacer(func(h transport.Header, _ int) unsafe.Pointer {
		if h[0]%2 == 0 {
			return nil
		}
		return place
	})
	for number := range uint64(6) {
		from.send(t, number, n)
		f := to.receive(t, number, n)
		if placed := f.Payload() == place; placed != (number%2 == 1) {
			t.Errorf("frame %d: placed is %v", number, placed)
		}
		to.release(f)
	}
}
