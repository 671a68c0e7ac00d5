package host

import (
	"unsafe"

	"goccl/core/internal/reduce"
)

// slotWriter fills a link's slots when data flows only one way. Each slot then comes back in the receiver's cache, and an ordinary store
// must first fetch its line from there. Between cores that share no cache, that takes twice as long as a streaming (non-temporal) store,
// and between others it is faster. A thread can move to another core at any time, so the writer keeps timing both.
type slotWriter struct {
	cost   [2]float32 // of cached and of streaming stores, in nanoseconds a byte; zero until known
	writes uint32
}

const (
	leastTimed = 32 << 10 // bytes; for fewer, reading the clock would cost too much
	probeEvery = 64       // once in so many writes, it tries the kind of store that it is not using

	// The receiver reads a streamed slot from memory, which the writer cannot time. So streaming must win by this factor.
	streamingMargin = 2
)

const cachedStores, streamingStores = 0, 1

func (w *slotWriter) write(slot, from unsafe.Pointer, n int) {
	if n < leastTimed {
		reduce.Copy(slot, from, n)
		return
	}
	way, start := w.next(), uptime()
	if way == streamingStores {
		reduce.CopyToMemory(slot, from, n)
	} else {
		reduce.Copy(slot, from, n)
	}
	w.record(way, float32(uptime()-start)/float32(n))
}

func (w *slotWriter) next() (way int) {
	w.writes++
	if w.cost[streamingStores] > 0 && w.cost[cachedStores] > streamingMargin*w.cost[streamingStores] {
		way = streamingStores
	}
	if w.writes%probeEvery == 0 {
		return 1 - way
	}
	return way
}

// record lets a cost rise only slowly, since an interrupt or a page fault makes a single write look slow.
func (w *slotWriter) record(way int, cost float32) {
	if known := w.cost[way]; known > 0 {
		cost = (known + min(cost, 2*known)) / 2
	}
	w.cost[way] = cost
}
