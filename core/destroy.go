package core

import (
	"context"
	"math"
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// Destroy waits for unfinished calls, checks that the ranks agreed on the last ones, and frees the communicator
// whatever the result. It returns a failure only if no other method has. A receive into host memory that meets no
// message within a second is cancelled.
//
// Beyond that, it waits for another rank only if this one's last collective had a root, or if one of its
// messages has not been received: until that rank makes the matching call, or for 30 seconds at most.
func (c *Comm) Destroy() (err error) {
	if c.closing.Swap(true) {
		return errDestroyed
	}
	if !c.dormant.Load() {
		c.finishCalls()
		c.confirmLastCalls(false)
		if c.relays.Load() {
			c.confirmLastCalls(true)
		}
	}
	if !c.reported.Load() {
		err = c.Err()
	}
	c.close()
	return err
}

var errDestroyed = fault.New(fault.InvalidUsage, "the communicator has been destroyed")

const receiveWithin, confirmWithin = time.Second, 30 * time.Second

// finishCalls waits for unfinished calls and launched graphs, under the watchdog's eye, but not for messages that can no longer be matched.
func (c *Comm) finishCalls() {
	for pace, start := newBackoff(), clock.Now(); ; {
		waiting := c.waiting(nil)
		if len(waiting) == 0 && !c.gpu.Load().ReplaysQueued() || !pace.wait(c.life) {
			return
		}
		c.watchdog.arm()
		if clock.Since(start) > receiveWithin {
			c.host.CancelReceives(errDestroyed, func(int) bool { return true })
			c.checkUnmetSend(false)
			c.checkUnmetSend(true)
			c.checkLoneCUDAMessage(waiting)
		}
	}
}

// checkUnmetSend fails the communicator if a send waits for a rank that is destroying it too.
func (c *Comm) checkUnmetSend(cuda bool) {
	unmet := c.path(cuda).Status(c.rank, 0).Unmatched
	if unmet == nil || unmet.Kind != Send {
		return
	}
	ctx, cancel := clock.WithTimeout(c.life, answerWithin)
	defer cancel()
	peer := int(unmet.Root)
	sent := c.path(cuda).Status(peer, 0).Sent
	if r := c.ask(ctx, peer, question{}); r != nil && r.makesNoMore(cuda) && !r.Left && r.status(cuda).Matched < sent {
		c.fail(fault.New(fault.Mismatch, "rank %d is destroying the communicator without having received rank %d's %v%s",
			peer, c.rank, unmet, c.firstCauseOf(peer)))
	}
}

// checkLoneCUDAMessage fails the communicator if a message's peer is destroying it too, and has made no matching call.
// A stream may be waiting for that message, so it cannot be cancelled as a receive on the host is.
func (c *Comm) checkLoneCUDAMessage(waiting []call.Waiting) {
	relayed := func(w call.Waiting) bool {
		return w.CUDA && w.Kind == Recv && c.relays.Load() && !w.Relayed && !w.Granted
	}
	lone := func(w call.Waiting) bool { return w.Alone || relayed(w) && len(w.Peers) > 0 }
	first := slices.IndexFunc(waiting, lone)
	if first < 0 {
		return
	}
	made, peer := waiting[first], int(waiting[first].Root)
	ctx, cancel := clock.WithTimeout(c.life, answerWithin)
	defer cancel()
	r := c.ask(ctx, peer, question{})
	if r == nil || !r.Closing || r.Left || r.Sending || relayed(made) && c.relay.Status(peer, 0).Matched < r.status(true).Sent {
		return
	}
	if slices.ContainsFunc(c.waiting(nil), func(w call.Waiting) bool { return w.ID == made.ID && lone(w) }) { // still
		c.fail(fault.New(fault.Mismatch, "rank %d is destroying the communicator without having matched rank %d's %v%s",
			peer, c.rank, made.Record, c.firstCauseOf(peer)))
	}
}

// confirmLastCalls finds the disagreements that would otherwise show at a later call. A rank that only sent has heard
// from nobody; and if any two ranks differ, then so do two neighbours.
func (c *Comm) confirmLastCalls(cuda bool) {
	ctx, cancel := clock.WithTimeout(c.life, confirmWithin)
	defer cancel()
	neighbours := []int{(c.rank + 1) % c.size, (c.rank + c.size - 1) % c.size}
	for _, rank := range slices.Compact(slices.Sorted(slices.Values(append(c.path(cuda).Correspondents(), neighbours...)))) {
		own := c.path(cuda).Status(rank, math.MaxUint64)
		var last call.Record
		if n := len(own.Recent); n > 0 && slices.Contains(neighbours, rank) && call.Rooted(own.Recent[n-1].Kind) {
			last = own.Recent[n-1]
		}
		if rank != c.rank && (last.Seq > 0 || own.Sent > 0) {
			c.confirm(ctx, rank, cuda, last, own.Sent)
		}
	}
	c.waiting(nil) // looks at what has arrived meanwhile
}

// confirm waits until rank has made the call last, if there is one, and has received the messages sent to it.
func (c *Comm) confirm(ctx context.Context, rank int, cuda bool, last call.Record, sent uint64) {
	for pace := newBackoff(); ; {
		r := c.ask(ctx, rank, question{Seq: last.Seq})
		if r == nil { // gone without a word, or stopped: nothing more can be learned
			return
		}
		if err := c.judge(r); err != nil {
			c.fail(err)
			return
		}
		switch theirs, closing := r.status(cuda), r.makesNoMore(cuda); {
		case theirs.Issued < last.Seq && closing:
			err := fault.From(call.Unmatched(last, rank, "destroyed the communicator without making that call"))
			err.Message += c.firstCauseOf(rank)
			c.fail(err)
		case theirs.Matched < sent && closing && !r.Left:
			c.log.Sugar().Warnf("rank %d never received %d of this rank's messages", rank, sent-theirs.Matched)
		case closing || r.Left || theirs.Issued >= last.Seq && theirs.Matched >= sent:
		case pace.wait(ctx):
			continue
		case c.life.Err() == nil:
			c.log.Sugar().Warnf("destroying the communicator, though %s has not matched this rank's last calls",
				c.describe(rank))
		}
		return
	}
}

// leave tells the other ranks that this one will make no more calls.
func (c *Comm) leave() {
	c.leaves.Do(func() {
		if group := c.group.Load(); group != nil {
			c.left.Store(true)
			r := c.report(c.rank, question{Seq: math.MaxUint64, Ballots: true})
			r.Closing, r.Left = true, true
			group.Leave(r.encode())
		}
	})
}

func (c *Comm) close() {
	c.leave()
	c.delist()
	if c.failure.Set(errDestroyed) {
		c.spreads.Do(func() { c.end(errDestroyed) })
	}
	c.spread(false)
	c.reported.Store(true)
	c.ReleaseStreams()
	c.shed()
}

// shed gives up all but the rank's place in the control plane.
func (c *Comm) shed() { c.sheds.Do(c.unlink) }

func (c *Comm) unlink() {
	c.delist()
	c.dormant.Store(true)
	c.watchdog.stop()
	c.host.Close()
	c.relay.Close()
	if g := c.gpu.Load(); g != nil {
		c.oneSided.Load().Close()
		g.Close()
	}
	c.linksMu.Lock()
	c.unlinked = true
	c.linksMu.Unlock()
	for _, link := range c.links {
		link.Close()
	}
	c.tracer.Close()
	c.dismiss()
	c.endpoint.release(c.secretName)
}
