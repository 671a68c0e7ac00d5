package core

// This file is the public face of package elastic.

import (
	"context"
	"fmt"
	"net/url"
	"strings"
	"time"

	"goccl/core/internal/control"
	"goccl/core/internal/elastic"
	"goccl/core/internal/fault"
	"goccl/core/internal/host"
	"goccl/core/internal/member"
)

// MaxShards is the most that an elastic job's step can have.
const MaxShards = 4096

const (
	maxTerms = 4 << 20

	// Giving up on a worker that was only slow costs little, since it joins again.
	workerHeartbeatTimeout = 5 * time.Second
	workersConnectWithin   = 20 * time.Second
)

// WorkerConfig describes a worker of an elastic job. All ranks of one worker give the same values.
type WorkerConfig struct {
	URL       string        // goccl://host:port/JOB, where a `goccl serve` listens
	Shards    int           // of each step
	Terms     string        // lines that describe the model. A worker whose lines differ from the job's is refused
	Step      int64         // how many steps its state has had
	SaveEvery time.Duration // the time between checkpoints; zero for none
	Ranks     *Comm         // if the worker has several ranks, a communicator of them that nothing else uses
}

// Worker is one rank's part in an elastic job, whose workers may come and go. It tells a training loop what to do, one [Task] at a time,
// and touches no tensor itself. One goroutine at a time may call Next or Close.
type Worker struct{ worker *elastic.Worker }

// Action is a kind of [Task].
type Action = elastic.Action

// The actions.
const (
	Restore = elastic.Restore // load the latest checkpoint, if that is ahead of this worker
	Copy    = elastic.Copy    // send the state to each worker whose source this one is, or receive it and keep it aside
	Load    = elastic.Load    // take on the state that was received
	Compute = elastic.Compute // compute this worker's shards, and sum all shards over Comm
	Apply   = elastic.Apply   // the sum is committed: update the state with it
	Leave   = elastic.Leave   // the job no longer needs this worker
)

// Task is what a [Worker] must do next.
type Task struct {
	Action Action
	Step   int64
	ID     uint64 // names the worker until it has to join again
	First  bool   // it is the job's first worker, which writes the checkpoints

	// Comm is for a Copy or a Compute. It has one rank of each worker, and lasts until the next task. Do not end it, but revoke it if a CUDA
	// call fails.
	Comm *Comm

	Sources []int // for Copy: the worker from which each gets the state, which is itself if it needs none
	Owners  []int // for Compute: the worker of each shard
	Keep    bool  // for Compute: the shards from the last Compute still count, and need not be computed again
	Save    bool  // for Apply: write a checkpoint afterwards
}

// Outcome is how a [Task] went.
//
//	Failed      bool          // a call on its Comm failed. A Compute has still computed its shards
//	Discarded   bool          // a Compute's shards must be computed again
//	Busy        time.Duration // how long those took
//	Fingerprint uint64        // of the weights with which it began. A worker fails if its own differs from the first worker's.
//	                          // Zero turns that check off for the whole job. Pass it if the workers' hardware differs
//	Step        int64         // after a Restore or a Load, how many steps the state has had
type Outcome = elastic.Outcome

// NewWorker checks the configuration. The worker joins at its first call of Next.
func NewWorker(cfg WorkerConfig) (*Worker, error) {
	at, err := url.Parse(strings.TrimSpace(cfg.URL))
	switch {
	case err != nil || at.Scheme != "goccl" || at.Port() == "" || strings.Trim(at.Path, "/") == "":
		return nil, fault.New(fault.InvalidArgument, "%q must have the form goccl://host:port/JOB", cfg.URL)
	case cfg.Shards < 1 || cfg.Shards > MaxShards:
		return nil, fault.New(fault.InvalidArgument, "a step has 1 to %d shards, not %d", MaxShards, cfg.Shards)
	case cfg.Step < 0 || cfg.SaveEvery < 0:
		return nil, fault.New(fault.InvalidArgument, "the step or the time between checkpoints is negative")
	case len(cfg.Terms) > maxTerms:
		return nil, fault.New(fault.InvalidArgument, "the model's description has %d bytes, and the limit is %d", len(cfg.Terms), maxTerms)
	}
	job := strings.Trim(at.Path, "/")
	commConfig := Config{Name: job, HeartbeatTimeout: workerHeartbeatTimeout}
	settings, err := commConfig.settings()
	if err != nil {
		return nil, err
	}
	if !settings.Reproducible {
		return nil, fault.New(fault.InvalidUsage, "an elastic job needs the fixed order of sums, so GOCCL_REPRODUCIBLE must not be 0")
	}
	if _, err := control.ServedID(at.Host, job); err != nil {
		return nil, err
	}
	p := elastic.Params{
		Job: job, Shards: cfg.Shards, Step: cfg.Step, SaveEvery: cfg.SaveEvery, InitTimeout: settings.InitTimeout,
		Dial: func() elastic.Server { return control.NewLeaseClient(at.Host, settings) },
		Connect: func(ctx context.Context, rendezvous uint64, rank, size int) (elastic.Comm, error) {
			id, _ := control.ServedID(at.Host, fmt.Sprintf("%s\x00%x", job, rendezvous)) // The address has been checked.
			own := settings
			own.InitTimeout = min(own.InitTimeout, workersConnectWithin)
			return asWorkerComm(realPlatform().init(ctx, UniqueID(id), rank, size, commConfig, &own, member.Lineage{JobName: job}))
		},
	}
	rank, ranks := 0, 1
	if cfg.Ranks != nil {
		p.Ranks, rank, ranks = workerComm{cfg.Ranks}, cfg.Ranks.Rank(), cfg.Ranks.Size()
	}
	p.Log = newLog(settings, rank, job)
	p.Terms = fmt.Sprintf("goccl %s, protocol %d\nshards=%d\n%d ranks a worker\n%s", Version, host.Protocol, cfg.Shards, ranks, cfg.Terms)
	return &Worker{elastic.New(p)}, nil
}

// Next takes the outcome of the last task, which is zero at first, and returns the next. It waits for the other workers, and outlasts
// their failures. A step is applied by all workers that stay in the job, or by none. After an error, only Close is of use.
func (w *Worker) Next(ctx context.Context, last Outcome) (Task, error) {
	t, err := w.worker.Next(ctx, last)
	comm, _ := t.Comm.(workerComm)
	return Task{t.Action, t.Step, t.ID, t.First, comm.Comm, t.Sources, t.Owners, t.Keep, t.Save}, err
}

// AskToLeave makes the worker hand over at the next commit. Any goroutine may call it.
func (w *Worker) AskToLeave() { w.worker.AskToLeave() }

// HoldsLease asks the server whether the worker with a Task's ID is still on the side that may go on. Any goroutine may call it. Ask it
// before you publish a checkpoint.
func (w *Worker) HoldsLease(ctx context.Context, id uint64) bool { return w.worker.HoldsLease(ctx, id) }

// Close leaves the job, and frees its communicators.
func (w *Worker) Close() { w.worker.Close() }
