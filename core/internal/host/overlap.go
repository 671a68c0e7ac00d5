package host

// On a long link, a collective would spend most of its time waiting. So later ones begin meanwhile, unless their buffers overlap. They
// still finish in order.
//
// Each collective starts one lane further on than the one before, and uses a lane only once the earlier ones are through with it. So a
// lane's frames are in the same order whether or not a rank overlaps its calls, and the ranks need not agree on that.

import (
	"slices"
	"unsafe"

	"goccl/core/internal/call"
)

// mostAhead is how many collectives may run beside the oldest.
const mostAhead = 15

// advanceAhead begins the collectives that can, and advances all that have begun but for the oldest.
func (c *Comm) advanceAhead() (moved bool) {
	for queue := c.collectives.all(); len(c.ahead) < min(len(queue)-1, mostAhead); {
		next := 1 + len(c.ahead)
		if slices.ContainsFunc(queue[:next], func(earlier *Task) bool { return c.conflict(earlier, queue[next]) }) {
			break
		}
		r := &runner{comm: c}
		if last := len(c.spareRunners) - 1; last >= 0 {
			r, c.spareRunners = c.spareRunners[last], c.spareRunners[:last]
		}
		r.begin(queue[next], c.completed+1+uint64(next))
		c.ahead = append(c.ahead, r)
	}
	for i := 0; i < len(c.ahead) && !c.ended; i++ {
		moved = c.ahead[i].advance() || moved
	}
	return moved
}

// nextRunner follows the end of the oldest collective.
func (c *Comm) nextRunner() {
	if len(c.ahead) > 0 {
		c.spareRunners, c.runner = append(c.spareRunners, c.runner), c.ahead[0]
		c.ahead = slices.Delete(c.ahead, 0, 1)
	}
}

// mayUse reports whether the earlier collectives are through with a lane.
func (r *runner) mayUse(l *lane) bool {
	c := r.comm
	for i, earlier := 0, c.runner; earlier != r; i++ {
		if index := (l.number - earlier.firstLane + c.laneCount) % c.laneCount; index < len(earlier.lanes) && earlier.lanes[index].tile < earlier.tiles {
			return false
		}
		earlier = c.ahead[i]
	}
	return true
}

// conflict reports whether one of two collectives may write what the other reads or writes.
func (c *Comm) conflict(a, b *Task) bool {
	if a.Views != nil || b.Views != nil { // Those are packed from memory that is not known here.
		return true
	}
	inA, outA := c.extents(a)
	inB, outB := c.extents(b)
	meetsAny := func(written extent, others ...extent) bool { return slices.ContainsFunc(others, written.meets) }
	feedbackA, feedbackB := c.feedbackExtent(a), c.feedbackExtent(b)
	return meetsAny(outA, inB, outB, feedbackB) || meetsAny(feedbackA, inB, outB, feedbackB) || meetsAny(inA, outB, feedbackB)
}

func (c *Comm) feedbackExtent(t *Task) extent {
	if t.Feedback == nil {
		return extent{}
	}
	count := t.In.First.Count
	if call.SplitsInput(t.Kind) {
		count *= c.Size
	}
	return extent{uintptr(t.Feedback), uintptr(t.Feedback) + uintptr(4*count)}
}

// extent is a range of addresses.
type extent struct{ start, end uintptr }

func (e extent) meets(other extent) bool { return e.start < other.end && other.start < e.end }

// extents cover a call's input and its output, with any gaps between their blocks.
func (c *Comm) extents(t *Task) (in, out extent) {
	cover := func(side *call.Side, split bool) extent {
		blocks, e := side.List, extent{start: ^uintptr(0)}
		if first := side.First; blocks == nil {
			if split {
				first.Count *= c.Size
			}
			blocks = []call.Block{first}
		}
		for _, b := range blocks {
			if b.Count > 0 && b.Addr != nil {
				e = extent{min(e.start, uintptr(b.Addr)), max(e.end, uintptr(unsafe.Add(b.Addr, b.Count*t.Type.Size()-1))+1)}
			}
		}
		return e
	}
	return cover(&t.In, call.SplitsInput(t.Kind)), cover(&t.Out, call.SplitsOutput(t.Kind))
}
