package rma

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

// departureGrace is how long what a departed rank sent may take to be seen, by a goroutine or by a kernel that awaits its turn.
const departureGrace = 200 * time.Millisecond

// Waiting appends this rank's unfinished calls, chunks and kernels. It makes no driver call.
func (c *Comm) Waiting(out []call.Waiting) []call.Waiting {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.own == nil || c.stopped {
		return out
	}
	if c.own.status.Refused.Load() != 0 {
		fault.Go(c.GPU.Fail, c.Check)
	}
	c.reap()
	for _, o := range c.live {
		w := call.Waiting{Record: o.record, ID: call.OneSidedIDs | o.id, Timeout: o.timeout}
		w.Alone = o.waits() && !o.arrived
		if w.Alone {
			w.Peers = c.appendAwaited(nil, int(o.record.Root))
		}
		out = append(out, w)
	}
	return c.waitingKernel(c.waitingChunks(out))
}

// appendAwaited appends a rank that a call waits for. It leaves out one that has only just gone, since what that rank sent may
// still arrive.
func (c *Comm) appendAwaited(ranks []int, rank int) []int {
	if gone := c.Departed(rank).Learned; !gone.IsZero() && clock.Since(gone) < departureGrace {
		return ranks
	}
	return append(ranks, rank)
}

// waitingKernel lists a user's kernel that says that it has waited long. It cannot say from whom a signal is due.
func (c *Comm) waitingKernel(out []call.Waiting) []call.Waiting {
	resumed := c.own.status.Resumed.Swap(0) != 0
	if resumed || c.kernelID == 0 {
		c.ids++
		c.kernelID = c.ids
	}
	awaited := c.own.status.Awaited.Load()
	if awaited == 0 {
		return out
	}
	rank := int(awaited) - kernels.AwaitedRank
	w := call.Waiting{ID: call.OneSidedIDs | c.kernelID, Timeout: c.Timeout, Record: call.Record{Rank: c.Rank,
		Signature: call.Signature{Kind: call.WaitSignal, Count: 1, Root: int32(rank), CUDA: true}}}
	if awaited != kernels.AwaitedAny {
		w.Peers = c.appendAwaited(nil, rank)
		return append(out, w)
	}
	for other := range c.Size {
		if other != c.Rank && !c.Departed(other).Orderly {
			w.Peers = c.appendAwaited(w.Peers, other)
		}
	}
	if w.Peers == nil && c.Size > 1 && c.Departed((c.Rank+1)%c.Size).Orderly { // All the others have left.
		w.Peers = c.appendAwaited(nil, (c.Rank+1)%c.Size)
	}
	return append(out, w)
}

// Active reports whether Waiting may grow with no further call.
func (c *Comm) Active() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, d := range c.devices {
		if !c.stopped && d.Barriers+d.Exchanges+d.Contexts > 0 {
			return true
		}
	}
	return false
}

// Check fails the communicator if a put's kernel has found its window closed. Its stream has gone on.
func (c *Comm) Check() {
	var refused uint64
	ended := false
	c.mu.Lock()
	if c.own != nil && !c.stopped {
		refused = c.own.status.Refused.Load()
	}
	rank := int(refused >> 32)
	if refused != 0 {
		ended = c.pages[rank-c.Team.First].status.Failed.Load() != 0
	}
	c.mu.Unlock()
	if ended {
		start := clock.Now()
		_ = poll.Until(context.Background(), slowest, func() bool { return c.GPU.Err() != nil || clock.Since(start) > fault.CauseDelay })
		c.GPU.Fail(fault.New(fault.RankLost, "rank %d put data to rank %d, which had aborted or destroyed the communicator", c.Rank, rank))
	} else if refused != 0 {
		c.GPU.Fail(errLatePut(c.Rank, uint32(refused), rank))
	}
}

func errLatePut(from int, window uint32, to int) error {
	return fault.New(fault.Mismatch, "rank %d put data into window %d after rank %d had deregistered it. "+
		"Signal after the last put, wait for that, and synchronise the stream before deregistering.", from, window, to)
}

// Last is the latest call, or zero.
func (c *Comm) Last() call.Record {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.last
}

// Outstanding tells what would be lost if the communicator were suspended. The ranks' unmatchedSignals add up to zero if each signal
// has its wait.
func (c *Comm) Outstanding() (windows int, unmatchedSignals int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.windows), c.unmatched
}

var errClosed error = fault.New(fault.InvalidUsage, "the communicator has been destroyed or suspended")

func (c *Comm) whyStopped() error { return cmp.Or(c.GPU.Err(), errClosed) }

// Abort ends the waits of this rank's streams and kernels, for good, once no put can touch its memory. It does not block. The
// communicator's error must be set.
func (c *Comm) Abort() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped {
		return
	}
	c.stopped = true
	c.end()
	if c.own == nil {
		close(c.released)
		return
	}
	c.reap()
	c.own.status.Failed.Store(1)
	for slot := range c.slots {
		c.own.gates[slot].Store(0)
	}
	c.cancelChunks()
	channel := c.channel
	fault.Go(c.GPU.Fail, func() {
		defer c.release()
		if channel != nil {
			channel.Close()
		}
		c.awaitKernels()
	})
}

// awaitKernels returns when the kernels that may have passed a gate before it was closed have ended.
func (c *Comm) awaitKernels() {
	start := clock.Now()
	await := func(rank int, word *atomic.Uint64) {
		var first uint64
		_ = poll.Until(context.Background(), slowest, func() bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			if c.closed {
				return true
			}
			now, gone := word.Load(), c.Departed(rank).Learned
			first = cmp.Or(first, now)
			return now == 0 || now != first || !gone.IsZero() && clock.Since(gone) > departureGrace || clock.Since(start) > kernels.Longest
		})
	}
	for member := range c.Team.Size {
		await(c.Team.First+member, &c.own.active[member])
	}
	await(c.Rank, &c.own.status.Draining)
}

// release ends every wait of this rank's streams.
func (c *Comm) release() {
	const beyondAny = 1 << 62
	c.mu.Lock()
	defer c.mu.Unlock()
	for rank, p := range c.peers {
		counters := &c.own.counters[rank]
		counters.sent.Store(beyondAny)
		for tag := range p.awaited {
			counters.signals[tag].arrived.Store(beyondAny)
		}
	}
	close(c.released)
}

// Close precedes the Destroy of Params.GPU, whose reclaimer then frees everything.
func (c *Comm) Close() {
	c.Abort()
	<-c.released
	c.workers.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
}
