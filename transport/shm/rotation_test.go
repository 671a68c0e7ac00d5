package shm

import (
	"testing"

	"goccl/transport"
)

// Both ends run the tiles of an all-reduce: each sends one, and gets its answer in the same slot.
func TestHowManySlotsTakeTurns(t *testing.T) {
	const full = transport.SlotSize
	for _, c := range []struct {
		name       string
		busyLinks  int
		own, peers []int // the bytes of each tile of a call
		want       int
	}{
		{"full tiles", 1, []int{full}, []int{full}, 1},
		{"a short last tile", 1, []int{full, full - 4}, []int{full, full}, 2},
		{"the peer's short last tile", 1, []int{full, full}, []int{full, full - 4}, 2},
		{"half tiles", 1, []int{full / 2}, []int{full / 2}, 3},
		{"half tiles on two links", 2, []int{full / 2}, []int{full / 2}, 2},
		{"the least for a large slot", 1, []int{smallSize + 1}, []int{smallSize + 1}, largeShare},
		{"small slots", 1, []int{smallSize}, []int{smallSize}, 1},
	} {
		t.Run(c.name, func(t *testing.T) {
			a := open(t)
			var ends [2][2]transport.Link
			for i := range ends {
				ends[i][0], ends[i][1] = link2(t, a, open(t))
			}
			used := map[int]bool{}
			for call := range 2 * maxFullInARow {
				for tile := range c.own {
					for i, pair := range ends[:c.busyLinks] {
						id := sendAndAnswer(t, pair[0], pair[1], c.own[tile])
						sendAndAnswer(t, pair[1], pair[0], c.peers[tile])
						if i == 0 && call >= maxFullInARow {
							used[id] = true
						}
					}
				}
			}
			if len(used) != c.want {
				t.Errorf("%d slots were used, want %d", len(used), c.want)
			}
		})
	}
}

func sendAndAnswer(t *testing.T, from, to transport.Link, bytes int) (slotID int) {
	slot, ok := from.Reserve(bytes)
	if !ok {
		t.Fatal("no slot is free")
	}
	frame := transport.Frame{Slot: slot}
	for _, way := range [][2]transport.Link{{from, to}, {to, from}} {
		way[0].Send(transport.Header{}, frame.Slot, bytes)
		if !way[1].Receive(&frame) {
			t.Fatal("a frame is missing")
		}
	}
	from.Release(frame.Slot)
	return slot.ID
}
