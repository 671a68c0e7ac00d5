package elastic

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
	"go.uber.org/zap"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// Params is what a worker needs. All ranks of one worker give the same values.
type Params struct {
	Job       string
	Terms     string // lines that must be the same on all workers
	Shards    int
	Step      int64         // how many its state has had
	SaveEvery time.Duration // zero for never
	Ranks     Comm          // the worker's own; nil if it is one rank

	Log         *zap.Logger
	InitTimeout time.Duration // for the server's first answer
	Dial        func() Server
	// Connect makes a rank's end of a communicator, at a rendezvous of the job's server.
	Connect func(ctx context.Context, rendezvous uint64, rank, size int) (Comm, error)
}

// Action is a kind of task.
type Action int

// The actions. Their values are gocclAction's.
const (
	Restore Action = iota + 1 // load the latest checkpoint, if that is ahead of this worker
	Copy                      // send the state to each worker whose source this one is, or receive it and keep it aside
	Load                      // take on the state that was received
	Compute                   // compute this worker's shards, and sum all shards over Comm
	Apply                     // the sum is committed: update the state with it
	Leave                     // the job no longer needs this worker
)

// Task is what a worker must do next.
type Task struct {
	Action Action
	Step   int64
	ID     uint64 // names this worker until it has to join again
	First  bool   // it is the job's first worker, which writes the checkpoints

	Comm    Comm  // has this rank, and the one in its place of every other worker
	Sources []int // for Copy, by worker
	Owners  []int // for Compute, by shard
	Keep    bool  // for Compute: the shards from this worker's last Compute still count, and need not be computed again
	Save    bool  // for Apply: write a checkpoint afterwards
}

// Outcome is how the last task went.
type Outcome struct {
	Failed      bool          // a call on its Comm failed. A Compute has still computed its shards
	Discarded   bool          // a Compute's shards must be computed again
	Busy        time.Duration // how long those took
	Fingerprint uint64        // of the weights with which it began; zero if they may differ from the other workers'
	Step        int64         // after a Restore or a Load, how many steps the state has had
}

// obstacle is what stands between a worker and its next exchange. A larger value outranks a smaller.
type obstacle int64

const (
	none obstacle = iota
	commFailed
	outside // it is not in the job
)

// Worker is one rank's part in an elastic job. One goroutine at a time may call Next or Close.
type Worker struct {
	Params
	ranksEach, place int // its ranks, and this one's number among them

	own     note
	task    Task  // the last one
	fresh   int   // how many shards that had to compute
	dealt   []int // the owners for the next step, if the last commit has settled them
	leavers []int // the workers that leave after the last commit
	failure error // is final

	membership
	speed    costEstimate
	history  history
	lastSave clock.Time
	stayed   bool  // it has put off leaving
	furthest int64 // the latest step that it knows the job to have reached

	askedToLeave atomic.Bool
	background   sync.WaitGroup
}

// New returns a worker that will join at its first call of Next.
func New(p Params) *Worker {
	w := &Worker{Params: p, ranksEach: 1, membership: membership{obstacle: outside}}
	w.own.Step, w.own.held = p.Step, make([]byte, (p.Shards+7)/8)
	if p.Ranks != nil {
		w.ranksEach, w.place = p.Ranks.Size(), p.Ranks.Rank()
	}
	return w
}

// AskToLeave makes the worker hand over at the next commit. Any goroutine may call it.
func (w *Worker) AskToLeave() { w.askedToLeave.Store(true) }

// Next waits for the other workers, and outlasts their failures. After an error, only Close is of use.
func (w *Worker) Next(ctx context.Context, last Outcome) (Task, error) {
	if w.failure != nil {
		return Task{}, w.failure
	}
	task, err := w.next(ctx, last)
	if err != nil {
		w.failure = err
		w.quit()
		return Task{}, err
	}
	task.Step, task.ID, task.Comm = w.own.Step, w.own.ID, w.peers
	task.First = w.comm != nil && w.index() == 0
	w.task = task
	w.history.begin(task.Action)
	return task, nil
}

func (w *Worker) next(ctx context.Context, last Outcome) (Task, error) {
	if w.task.Action == Leave {
		return w.task, nil
	}
	if err := w.takeOutcome(ctx, last); err != nil {
		return Task{}, err
	}
	switch {
	case w.task.Action == Copy && w.obstacle == none && w.task.Sources[w.index()] != w.index():
		return Task{Action: Load}, nil
	case w.task.Action == Apply && slices.Contains(w.leavers, w.index()):
		w.retire(true) // It keeps the lease, for its last checkpoint.
		return Task{Action: Leave}, nil
	case w.dealt != nil:
		return w.compute(w.dealt), nil
	}
	for {
		if w.obstacle == outside && w.own.Leaving {
			return Task{Action: Leave}, nil
		}
		notes, err := w.meet(ctx)
		if err == nil {
			err = w.agreeWithinWorker(ctx, nil)
		}
		if err != nil {
			return Task{}, err
		}
		if w.obstacle != none {
			continue
		}
		task, err := w.decide(notes)
		if task.Action != 0 || err != nil {
			return task, err
		}
	}
}

func (w *Worker) takeOutcome(ctx context.Context, last Outcome) error {
	w.history.end(last.Busy)
	if last.Failed && w.peers != nil {
		if err := w.noteFailure(ctx, w.peers.Err()); err != nil {
			return err
		}
	}
	if w.task.Action == Apply && w.dealt != nil { // Nothing can have gone wrong, so a step needs no more than its commit.
		w.own.Step++
		return nil
	}
	if err := w.agreeWithinWorker(ctx, &last); err != nil {
		return err
	}
	switch w.task.Action {
	case Restore, Load:
		if last.Step < w.furthest {
			w.warn(fmt.Sprintf("the workers that had reached step %d are lost, so the job goes on from step %d", w.furthest, last.Step))
			w.furthest = last.Step
		}
		w.own.Step, w.own.Synced = last.Step, true
		w.dropShards()
	case Compute:
		w.speed.add(last.Busy, w.fresh)
		w.own.Cost, w.own.Fingerprint, w.own.Prepared = w.speed.cost(), last.Fingerprint, w.obstacle == none
		w.own.Unchecked = w.own.Unchecked || last.Fingerprint == 0
		if last.Discarded {
			w.dropShards()
		}
	case Apply:
		w.own.Step++
	case Copy, Leave:
	}
	return nil
}

func (w *Worker) dropShards() {
	w.own.Prepared = false
	clear(w.own.held)
}

// noteFailure returns the error if going on with other workers would not help.
func (w *Worker) noteFailure(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting for the other workers")
	}
	if errors.Is(err, fault.Mismatch) {
		return err
	}
	w.obstacle = max(w.obstacle, commFailed)
	if w.comm != nil {
		w.comm.Revoke()
	}
	return nil
}

// decide returns no action if this worker has nothing to do before the next exchange.
func (w *Worker) decide(notes []note) (Task, error) {
	w.markAdmitted()
	switch permissionOf(notes, !w.proven && !w.planned) {
	case mustRejoin:
		w.warn("other workers hold the job's lease, so this one joins again")
		w.obstacle = outside
		return Task{}, nil
	case mustWait:
		w.warnOfWait("waiting for the job's lease, since other workers may be going on behind a network split. The server must answer at its address")
		if notes[w.index()].Leaving {
			w.obstacle = outside
		}
		return Task{}, nil
	case mayGoOn:
	}
	w.markProven()
	w.furthest = max(w.furthest, jobStep(notes))
	w.history.noteMembers(w, notes)
	w.own.Unchecked = w.own.Unchecked || some(notes, func(n *note) bool { return n.Unchecked })
	own := &notes[w.index()]
	switch sources := sourcesOf(notes); {
	case !some(notes, func(n *note) bool { return n.Synced }):
		if w.index() == 0 {
			return Task{Action: Restore}, nil
		}
		return Task{}, nil
	case some(notes, func(n *note) bool { return missedCommit(n, notes) }):
		if missedCommit(own, notes) {
			w.dropShards()
			return Task{Action: Apply}, nil
		}
		return Task{}, nil
	case sources != nil:
		w.own.Synced, w.own.Prepared = sources[w.index()] == w.index(), false
		return Task{Action: Copy, Sources: sources}, nil
	case w.summed && every(notes, func(n *note) bool { return n.Prepared }):
		if drifted := driftedWorkers(notes); drifted != nil {
			return Task{}, w.refuseSum(drifted)
		}
		return w.commit(notes), nil
	default:
		w.beginGrowth(notes)
		return w.compute(ownersOf(notes, w.Shards, true)), nil
	}
}

func (w *Worker) compute(owners []int) Task {
	task := Task{Action: Compute, Owners: owners, Keep: slices.Max(w.own.held) > 0}
	w.dealt, w.fresh, w.own.Prepared, w.summed = nil, 0, false, true
	for shard, owner := range owners {
		if owner == w.index() && !w.own.holds(shard) {
			w.own.held[shard/8] |= 1 << (shard % 8)
			w.fresh++
		}
	}
	w.history.noteOwners(w.own.Step, owners)
	return task
}

// commit also settles who takes part in the next step.
func (w *Worker) commit(notes []note) Task {
	w.dropShards()
	w.leavers, w.fruitless = nil, 0
	for worker, n := range notes {
		if n.Leaving {
			w.leavers = append(w.leavers, worker)
		}
	}
	allLeave := len(w.leavers) == len(notes)
	saves := notes[0].Save || allLeave
	if allLeave && (w.growth != nil || notes[0].Newcomers[0] != 0) { // They stay to hand over, and save once in case that takes too long.
		w.leavers, saves, w.stayed = nil, notes[0].Save || !w.stayed, true
	}
	task := Task{Action: Apply, Save: w.index() == 0 && w.SaveEvery > 0 && saves}
	if task.Save {
		w.lastSave = clock.Now()
	}
	if w.leavers == nil && !w.advanceGrowth(notes) {
		w.dealt = ownersOf(notes, w.Shards, false)
	}
	return task
}

// refuseSum discards the step's sum, since it has gradients from workers whose weights have drifted. It fails if this worker is one.
func (w *Worker) refuseSum(drifted []int) error {
	w.own.Prepared = false
	if !slices.Contains(drifted, w.index()) {
		return nil
	}
	return fault.New(fault.Mismatch, "this worker's weights differ from the first worker's at step %d, so the job goes on without it. "+
		"Check that the job's state lists the optimizer, and that every worker makes the same update", w.own.Step)
}

// warn speaks once for each worker.
func (w *Worker) warn(text string) {
	if w.place == 0 {
		w.Log.Warn(text)
	}
}

func (w *Worker) request(kind wire.LeaseRequest_Kind) *wire.LeaseRequest {
	return &wire.LeaseRequest{Kind: kind, Job: []byte(w.Job), Worker: w.own.ID}
}

// Close leaves the job. After any task but an Apply or a Leave, the other workers count this one as lost.
func (w *Worker) Close() {
	if w.failure == nil && (w.task.Action == Apply || w.task.Action == Leave) {
		w.retire(true)
	}
	w.failure = fault.ErrDestroyed
	w.quit()
	w.stopApplying()
	w.background.Wait()
}
