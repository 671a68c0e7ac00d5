package elastic

// Workers connect to newcomers in the background, while they go on with their steps. So a newcomer that is slow, or dies, holds nobody up.

import (
	"context"
	"slices"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
)

// growthState is how far a worker is with the larger communicator. A larger value outranks a smaller.
type growthState int64

const (
	connected growthState = iota
	connecting
	notConnected
)

type growth struct {
	cancel context.CancelFunc
	done   chan struct{}
	comm   Comm // is valid once done is closed, and nil after a failure
}

func (g *growth) state() growthState {
	if g == nil {
		return notConnected
	}
	select {
	case <-g.done:
		if g.comm == nil {
			return notConnected
		}
		return connected
	default:
		return connecting
	}
}

// beginGrowth invites the newcomers that the first worker has named, if any.
func (w *Worker) beginGrowth(notes []note) {
	newcomers := slices.DeleteFunc(slices.Clone(notes[0].Newcomers[:]), func(id uint64) bool { return id == 0 })
	if w.growth != nil || len(newcomers) == 0 {
		return
	}
	rendezvous, rank, size := notes[0].Rendezvous, w.comm.Rank(), (len(notes)+len(newcomers))*w.ranksEach
	if rank == 0 {
		w.holder.invite(&wire.Invitation{Rendezvous: rendezvous, Members: uint32(len(notes)), Newcomers: newcomers})
	}
	ctx, cancel := context.WithCancel(context.Background())
	g := &growth{cancel: cancel, done: make(chan struct{})}
	w.growth = g
	fault.Go(func(err error) { w.Log.Error(err.Error()) }, func() {
		defer close(g.done)
		c, err := w.Connect(ctx, rendezvous, rank, size)
		if err != nil {
			w.Log.Sugar().Infof("new workers could not join: %v", err)
			return
		}
		g.comm = c
	})
}

// advanceGrowth follows a commit. It reports whether the worker has moved to the larger communicator.
func (w *Worker) advanceGrowth(notes []note) (moved bool) {
	switch {
	case w.growth == nil:
		w.beginGrowth(notes)
	case some(notes, func(n *note) bool { return n.Growth == notConnected }):
		w.dropGrowth()
	case every(notes, func(n *note) bool { return n.Growth == connected }):
		g := w.growth
		w.growth = nil
		g.cancel()
		w.retire(true)
		w.moveTo(g.comm, true)
		return true
	}
	return false
}

func (w *Worker) dropGrowth() {
	g := w.growth
	if g == nil {
		return
	}
	w.growth = nil
	g.cancel()
	if w.holder != nil {
		w.holder.invite(nil)
	}
	w.background.Go(func() {
		<-g.done
		if g.comm != nil {
			w.discard(g.comm, false)
		}
	})
}
