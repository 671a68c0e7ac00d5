package shm

import (
	"sync/atomic"

	"goccl/transport"
)

// rotation decides how many of a link's large slots take turns. One would need the least cache. But a recent Xeon reads another
// core's lines at half speed if it keeps returning to fewer than about 64 pages. So a slot waits until this process has sent over
// 32 pages, which is a full slot, on any links. Its peers' slots supply the other half.
//
// Full slots alone are just enough, so a long run of them does without.
type rotation struct {
	lastTotal  uint64 // of all links' bytes, after this link last added to it
	fullInARow int    // payloads, sent or received
}

const longRun = 16 // payloads; more than a call of 1 MiB has on a link

func (r *rotation) count(bytes int) {
	r.fullInARow++
	if bytes < transport.SlotSize {
		r.fullInARow = 0
	}
}

// next counts a payload that is about to be sent, and returns how many slots should take turns.
func (r *rotation) next(bytes int, onAllLinks *atomic.Uint64) int {
	r.count(bytes)
	total := onAllLinks.Add(uint64(bytes))
	sinceLast := total - r.lastTotal
	r.lastTotal = total
	if r.fullInARow > longRun {
		return 1
	}
	return int(transport.SlotSize/sinceLast) + 1
}
