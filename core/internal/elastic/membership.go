package elastic

// This file gets a worker a communicator that works, and exchanges notes on it.

import (
	"context"
	"slices"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/core/internal/status"
	"goccl/internal/clock"
	"goccl/internal/random"
)

// Comm is what this package needs of a communicator. The ranks of a worker are consecutive in it.
type Comm interface {
	ID() string
	Rank() int
	Size() int
	Err() error
	Process(rank int) (host string, pid int)
	// ShowInStatus sets the function that describes its job.
	ShowInStatus(func() *status.Elastic)

	// AllGather takes equally many bytes from each rank.
	AllGather(ctx context.Context, own []byte) (all []byte, err error)
	// Subgroup makes one that fails when this one does, since a call there may wait for a rank that a lost one holds up.
	Subgroup(ctx context.Context, ranks []int) (Comm, error)

	// FailedRanks agrees on them, and on whether the others are a minority. Neither it nor Shrink needs a majority.
	FailedRanks(ctx context.Context) (failed []int, minority bool, err error)
	Shrink(ctx context.Context, excluded []int) (Comm, error)
	// HasLost reports whether a rank has exited or fallen silent.
	HasLost(rank int) bool
	// MayBeRunning is false for a rank that was seen to exit. One that has left may have gone on in another communicator.
	MayBeRunning(rank int) bool

	// Revoke fails every rank's calls, and Abort also leaves. Destroy must follow either.
	Revoke()
	Abort()
	Destroy()
}

// membership is a worker's place in the job.
type membership struct {
	obstacle obstacle
	comm     Comm    // has all ranks of all workers
	peers    Comm    // is a Task's Comm
	holder   *holder // only a worker's first rank has one
	growth   *growth
	unwatch  func()

	admitted bool // it has completed an exchange since it last asked to join
	proven   bool // and one with leave to go on, since comm was made
	planned  bool // comm has all workers of the one before it
	summed   bool // the workers' sums were made on comm, so none can have a part that a lost worker has discarded

	// These describe the failures since the job last had leave to go on.
	losses   []loss
	minority bool

	fruitless int // failures since the last commit that have lost no worker

	joining      Server   // while it waits for an invitation
	laterLineage []string // what a newcomer claims once it is admitted
	everAnswered bool     // the server
	failedJoins  int      // in a row
	waitingSince clock.Time
	warnedAt     clock.Time
}

// loss keeps a failed communicator open, since the proof that its lost ranks have exited may still arrive.
type loss struct {
	comm  Comm
	ranks []int
}

func (w *Worker) index() int { return w.comm.Rank() / w.ranksEach }

// meet returns the notes of all workers, or sets w.obstacle.
func (w *Worker) meet(ctx context.Context) (notes []note, err error) {
	obstacle, leavers := w.obstacle, w.leavers
	w.obstacle, w.leavers = none, nil
	switch {
	case obstacle == outside || obstacle == commFailed && !w.admitted: // A newcomer must not take the job's place.
		err = w.join(ctx)
	case obstacle == commFailed || leavers != nil: // Both take one way, since a failure may hide the leavers from some workers.
		err = w.shrink(ctx, leavers)
	}
	if err != nil || w.obstacle != none {
		return nil, err
	}
	if err = w.findPeers(ctx); err == nil {
		w.updateNote(ctx)
		notes, err = exchange(ctx, w.comm, &w.own, w.ranksEach)
	}
	if err != nil {
		return nil, w.noteFailure(ctx, err)
	}
	return notes, nil
}

func (w *Worker) findPeers(ctx context.Context) (err error) {
	if w.ranksEach == 1 {
		w.peers = w.comm
	}
	if w.peers != nil {
		return nil
	}
	var ranks []int
	for rank := w.place; rank < w.comm.Size(); rank += w.ranksEach {
		ranks = append(ranks, rank)
	}
	w.peers, err = w.comm.Subgroup(ctx, ranks)
	return err
}

func (w *Worker) updateNote(ctx context.Context) {
	if w.holder == nil {
		return
	}
	if !w.proven && !w.planned {
		w.holder.awaitAnswer(ctx)
	}
	n := &w.own
	var waiting []uint64
	n.Lease, waiting = w.holder.latest()
	n.Minority = w.minority
	n.Silent = slices.ContainsFunc(w.losses, func(l loss) bool { return slices.ContainsFunc(l.ranks, l.comm.MayBeRunning) })
	n.Save, n.Newcomers = clock.Since(w.lastSave) >= w.SaveEvery, [mostNewcomers]uint64{}
	if w.growth == nil && len(waiting) > 0 {
		n.Rendezvous = random.Uint64()
		copy(n.Newcomers[:], waiting)
	}
}

// moveTo replaces the communicator. The caller has dealt with the old one.
func (w *Worker) moveTo(c Comm, planned bool) {
	w.comm, w.proven, w.planned, w.summed = c, false, planned, false
	c.ShowInStatus(w.history.describe)
	w.unwatch = w.watchOwnRanks(c)
	if w.holder != nil {
		w.holder.moveTo(c.ID(), w.minority)
	}
}

func (w *Worker) markAdmitted() {
	if w.holder == nil && w.place == 0 {
		w.holder = w.hold(w.laterLineage)
	}
	w.admitted = true
}

func (w *Worker) markProven() {
	w.proven, w.minority, w.failedJoins, w.waitingSince = true, false, 0, clock.Time{}
	w.forgetLosses()
}

func (w *Worker) forgetLosses() {
	for _, l := range w.losses {
		w.discard(l.comm, false)
	}
	w.losses = nil
}

// detach takes the communicator from the worker, and returns it. It frees what belongs to it.
func (w *Worker) detach(orderly bool) (c Comm) {
	w.dropGrowth()
	if w.comm == nil {
		return nil
	}
	w.unwatch()
	w.comm.ShowInStatus(nil)
	if w.peers != nil && w.peers != w.comm {
		w.discard(w.peers, orderly)
	}
	c, w.comm, w.peers = w.comm, nil, nil
	return c
}

func (w *Worker) retire(orderly bool) {
	if c := w.detach(orderly); c != nil {
		w.discard(c, orderly)
	}
}

// discard does not wait, since leaving takes a while if a rank is silent.
func (w *Worker) discard(c Comm, orderly bool) {
	w.background.Go(func() {
		if !orderly {
			c.Abort()
		}
		c.Destroy()
	})
}

// quit gives up the worker's place, and keeps its state.
func (w *Worker) quit() {
	w.retire(false)
	w.forgetLosses()
	if w.holder != nil {
		w.background.Go(w.holder.release)
	}
	w.holder, w.admitted, w.minority, w.own.Synced = nil, false, false, false
	w.dropShards()
}

// join asks the server once. Unless that leads to a communicator, it leaves the worker outside.
func (w *Worker) join(ctx context.Context) error {
	w.quit()
	w.obstacle = outside
	invitation, err := w.shareInvitation(ctx, w.askToJoin)
	if err != nil || invitation == nil {
		return err
	}
	if w.place == 0 && invitation.GetMembers() == 0 { // It has the lease already.
		w.holder = w.hold(invitation.GetLineage())
	}
	workers := int(invitation.GetMembers()) + len(invitation.GetNewcomers())
	index := int(invitation.GetMembers()) + slices.Index(invitation.GetNewcomers(), w.own.ID)
	c, err := w.Connect(ctx, invitation.GetRendezvous(), index*w.ranksEach+w.place, workers*w.ranksEach)
	w.failedJoins++ // until it has leave to go on
	if err != nil {
		w.warnOfWait("cannot join the other workers yet: " + fault.From(err).Message)
		return w.noteFailure(ctx, err)
	}
	w.obstacle, w.lastSave = none, clock.Now()
	w.moveTo(c, invitation.GetMembers() > 0)
	if w.holder == nil { // Its claim would take the lease from the job, which may yet decide not to grow.
		w.laterLineage = append(invitation.GetLineage(), c.ID())
	}
	return nil
}

// askToJoin returns nil if the worker should ask again.
func (w *Worker) askToJoin(ctx context.Context) (*wire.Invitation, error) {
	const firstPause, longestPause = 20 * time.Millisecond, 8 // doublings
	sleep(ctx, firstPause<<min(w.failedJoins, longestPause)-firstPause)
	if w.joining == nil {
		w.joining, w.own.ID = w.Dial(), random.Uint64()|1
	}
	limited, cancel := clock.WithTimeout(ctx, answerWithin+joinWaits)
	defer cancel()
	request := w.request(wire.LeaseRequest_JOIN)
	request.Terms = []byte(w.Terms)
	answer, err := w.joining.Ask(limited, request)
	w.everAnswered = w.everAnswered || err == nil
	var final *fault.Error
	switch {
	case ctx.Err() != nil:
		return nil, fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting to join")
	case errors.As(err, &final):
		return nil, final
	case answer.GetRefusal() != nil:
		return nil, fault.New(fault.Mismatch, "this worker cannot join the job %q: %s", w.Job, answer.GetRefusal())
	case err != nil:
		w.warnOfWait("waiting for the server: " + err.Error())
		if !w.everAnswered && clock.Since(w.waitingSince) > w.InitTimeout {
			return nil, fault.Wrap(fault.Timeout, err, "no server answered within GOCCL_INIT_TIMEOUT, %v", w.InitTimeout)
		}
		sleep(ctx, renewEvery)
	case answer.GetInvitation() != nil:
		w.stopApplying()
	}
	return answer.GetInvitation(), nil
}

func (w *Worker) stopApplying() {
	if w.joining != nil {
		w.joining.Close()
		w.joining = nil
	}
}

// shrink goes on with the workers of which every rank is still there. If this is not one, it leaves it outside.
func (w *Worker) shrink(ctx context.Context, leavers []int) error {
	const mostTries, mostFruitless = 8, 5 // Each try needs another failure.
	w.dropGrowth()
	cause := w.comm.Err()
	for range mostTries {
		failed, minority, err := w.comm.FailedRanks(ctx)
		excluded := w.ranksOf(w.workersOf(failed))
		if err != nil || slices.Contains(excluded, w.comm.Rank()) {
			break
		}
		if len(failed) == 0 {
			w.fruitless++
		}
		if w.fruitless > mostFruitless && cause != nil {
			return fault.Wrap(fault.RankLost, cause, "the step fails again and again, although no worker is lost")
		}
		if smaller, err := w.comm.Shrink(ctx, excluded); err == nil {
			failed = slices.DeleteFunc(failed, func(rank int) bool { return slices.Contains(leavers, rank/w.ranksEach) })
			w.losses, w.minority = append(w.losses, loss{w.detach(false), failed}), w.minority || minority
			w.moveTo(smaller, false)
			return nil
		}
	}
	if ctx.Err() == nil {
		w.warn("this worker has lost touch with the job, and joins again")
	}
	w.obstacle = outside
	return w.noteFailure(ctx, nil)
}

func (w *Worker) workersOf(sortedRanks []int) (workers []int) {
	for _, rank := range sortedRanks {
		workers = append(workers, rank/w.ranksEach)
	}
	return slices.Compact(workers)
}

func (w *Worker) ranksOf(workers []int) (ranks []int) {
	for _, worker := range workers {
		for place := range w.ranksEach {
			ranks = append(ranks, worker*w.ranksEach+place)
		}
	}
	return ranks
}

// warnOfWait is silent about a short wait, and then speaks twice a minute.
func (w *Worker) warnOfWait(text string) {
	const after, every = 3 * time.Second, 30 * time.Second
	if w.waitingSince.IsZero() {
		w.waitingSince, w.warnedAt = clock.Now(), clock.Now().Add(after-every)
	}
	if clock.Since(w.warnedAt) > every {
		w.warnedAt = clock.Now()
		w.warn(text)
	}
}
