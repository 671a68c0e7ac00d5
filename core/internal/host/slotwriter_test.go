package host

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"unsafe"
)

func TestASlotWriterFollowsTheCostsAsTheyChange(t *testing.T) {
	var w slotWriter
	for _, phase := range []struct {
		name string
		cost [2]float32
		want int
	}{
		{"near cores", [2]float32{0.04, 0.05}, cachedStores},
		{"far cores", [2]float32{0.2, 0.05}, streamingStores},
		{"near cores again", [2]float32{0.04, 0.05}, cachedStores},
		{"a source that is in no cache", [2]float32{0.3, 0.25}, cachedStores},
	} {
		const settling, counted = 8 * probeEvery, 10 * probeEvery
		right := 0
		for i := range settling + counted {
			way, interrupted := w.next(), float32(0)
			if i%101 == 0 {
				interrupted = 50
			}
			w.record(way, phase.cost[way]+interrupted)
			if i >= settling && way == phase.want {
				right++
			}
		}
		if right < counted*9/10 {
			t.Errorf("%s: only %d of %d writes went the right way", phase.name, right, counted)
		}
	}
}

var slotMemory, sourceMemory = make([]byte, 2*leastTimed), make([]byte, 2*leastTimed) // outside any stack

func TestASlotWriterCopiesEitherWay(t *testing.T) {
	var w slotWriter
	random := rand.NewChaCha8([32]byte{})
	for i := range 2 * probeEvery {
		n := leastTimed - 5 + i
		_, _ = random.Read(sourceMemory)
		clear(slotMemory)
		w.write(unsafe.Pointer(&slotMemory[0]), unsafe.Pointer(&sourceMemory[i]), n)
		if !bytes.Equal(slotMemory[:n], sourceMemory[i:][:n]) || slotMemory[n] != 0 {
			t.Fatalf("write %d is wrong", i)
		}
	}
}
