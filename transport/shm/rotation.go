package shm

import (
	"sync/atomic"

	"goccl/transport"
)

// rotation decides how many of a link's large slots take turns. Reusing one slot would need the least cache. But a recent Xeon
// reads another core's lines at half speed if it keeps returning to fewer than about 64 pages. It reads its peers' slots, and its
// own when answers come back in them, so each process must use about 32 pages, which is one full slot. A slot is therefore used
// again only after the process has sent more than that, on all its links together.
type rotation struct {
	lastTotal  uint64 // the bytes sent on all links, up to this link's last payload
	fullInARow int    // how many of the latest payloads, sent or received, filled their slots
}

// While both ends send only full slots, one slot each reaches 64 pages, and a second would cost large calls about 4%. So slots stop
// taking turns after this many full ones in a row. A call of 1 MiB has no more on a link, so sizes just below it still rotate.
const maxFullInARow = 16

// count notes a payload that is sent or received.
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
	if r.fullInARow > maxFullInARow {
		return 1
	}
	return int(transport.SlotSize/sinceLast) + 1
}
