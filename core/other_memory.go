package core

// A message on host memory never matches a receive on CUDA memory, nor the reverse. A correct program may have both under way, so
// this file fails such a receive only when the message has lain unreceived for as long as a cycle may stand (cycle.go).

import (
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// strayMessage follows a message that would match a waiting receive if it were on the same kind of memory.
type strayMessage struct {
	nextLook time.Duration // by the receive's age
	since    clock.Time    // when it was first seen; zero if there is none
	receives uint64        // made on its kind of memory by then; a later one may have taken it
}

func (w *watchdog) checkOtherMemory(waiting call.Waiting, state *watched, age time.Duration) error {
	c, stray := w.comm, &state.stray
	if waiting.Kind != Recv || !waiting.Blocks && !waiting.CUDA || waiting.Granted || age < max(watchEvery, stray.nextLook) {
		return nil
	}
	stray.nextLook = age + c.heartbeat
	sent, found := c.unreceived(int(waiting.Root), waiting.Tag, !waiting.CUDA)
	if !found {
		stray.since = clock.Time{}
		return nil
	}
	receives := c.histories()[0].Receives
	if sent.CUDA {
		receives = c.histories()[1].Receives
	}
	if stray.since.IsZero() || stray.receives != receives {
		stray.since, stray.receives = clock.Now(), receives
	}
	limit := c.cycleLimit()
	own := []stalledCall{{Waiting: waiting, comm: c}}
	blocked := len(w.callers.obstacles(roleOf(Recv, sent.CUDA), own, limit/4)) > 0
	if left := limit - clock.Since(stray.since); left > 0 {
		stray.nextLook = age + min(c.heartbeat, left)
		return nil
	}
	if !blocked { // another thread may still receive it
		return nil
	}
	received := call.Record{Signature: waiting.Signature, Rank: c.rank}
	return fault.Wrap(fault.Mismatch, call.Mismatch(received, sent), "a message has not been received for %v, which is ten times GOCCL_HEARTBEAT_TIMEOUT", limit)
}

// unreceived finds a message from a rank, which may be AnyRank, for which this rank has made no receive.
func (c *Comm) unreceived(from int, tag int32, cuda bool) (sent call.Record, found bool) {
	senders := []int{from}
	if from == AnyRank {
		senders = c.everyone()
	}
	for _, rank := range senders {
		sent, found = c.path(cuda).Unreceived(rank, tag)
		if g := c.gpu.Load(); cuda && !found && g != nil {
			sent, found = g.Unreceived(rank, tag)
		}
		if found {
			return sent, true
		}
	}
	return sent, false
}
