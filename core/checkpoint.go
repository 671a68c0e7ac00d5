package core

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/bulletin"
	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
)

var errPrepared = fault.New(fault.InvalidUsage, "the communicator has been prepared for a checkpoint; restore it first")

// releaseWithin is how long sockets and GPU memory may take to be freed in the background.
const releaseWithin = 10 * time.Second

// PrepareCheckpoint is [Comm.Suspend] for all of a process's communicators, which also give up every socket, so that the
// process can be saved and moved. Every rank must call it. After ErrInvalidUsage they all work as before.
//
// One that has failed, or that a rank has left, could not be restored. It is an error until it is destroyed.
func PrepareCheckpoint(ctx context.Context, comms ...*Comm) error {
	done, err := change(comms...)
	if err != nil {
		return err
	}
	defer done()
	if slices.ContainsFunc(comms, func(c *Comm) bool { return c.prepared }) {
		return errPrepared
	}
	before := make([]*fault.Error, len(comms))
	for i, c := range comms {
		before[i] = c.refusal.Swap(errPrepared)
	}
	if err := restTogether(ctx, comms); err != nil {
		for i, c := range comms {
			c.refusal.Store(before[i])
		}
		return err
	}
	_ = inOrder(comms, func(_ int, c *Comm) error {
		if c.prepared = true; !c.suspended {
			c.mail = c.host.Mail()
		}
		c.leave()
		c.shed()
		return nil
	})
	awaitRelease(comms)
	return nil
}

// restTogether brings every communicator to rest, unless one of them, or one that they lead to, cannot be.
func restTogether(ctx context.Context, comms []*Comm) error {
	rested := make([]bool, len(comms))
	trouble := inOrder(comms, func(i int, c *Comm) (err error) {
		switch {
		case c.failure.Err() != nil:
			c.announceRevocation()
			err = fault.Wrap(fault.System, c.Err(), "communicator %s has failed, and must be destroyed before a checkpoint", c.label())
		case c.suspended:
			err = c.poll(ctx, "")
		default:
			err = c.comeToRest(ctx)
		}
		rested[i] = err == nil
		return err
	})
	var resting []*Comm
	for i, c := range comms {
		if rested[i] {
			resting = append(resting, c)
		}
	}
	return reachVerdict(ctx, resting, trouble)
}

func awaitRelease(comms []*Comm) {
	if len(livingComms(func(*Comm) bool { return true })) > 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), releaseWithin)
	defer cancel()
	for pace := newBackoff(); slices.ContainsFunc(comms, func(c *Comm) bool { return !c.gpu.Load().Freed() }) && pace.wait(ctx); {
	}
	if released := ctx.Err() == nil; (!control.Retire(releaseWithin) || !released) && len(comms) > 0 {
		comms[0].log.Warn("goccl still holds a socket or GPU memory, so a checkpoint may fail")
	}
}

// inOrder calls f for a few communicators at a time, and returns the earliest error. Every process takes them in one order, so
// the first that is unfinished has all of its ranks.
func inOrder(comms []*Comm, f func(i int, c *Comm) error) error {
	const atOnce = 32
	ends := map[string][]int{}
	for i, c := range comms {
		ends[c.id] = append(ends[c.id], i)
	}
	var (
		earliest fault.Latch
		all      sync.WaitGroup
		turns    = make(chan struct{}, atOnce)
	)
	for _, id := range slices.Sorted(maps.Keys(ends)) {
		turns <- struct{}{}
		all.Go(func() {
			results := make(chan error)
			for _, i := range ends[id] {
				fault.Go(func(err error) { results <- err }, func() { results <- f(i, comms[i]) })
			}
			for range ends[id] {
				if err := <-results; err != nil {
					earliest.Set(err)
				}
			}
			<-turns
		})
	}
	all.Wait()
	return earliest.Err()
}

// RestoreCheckpoint returns the communicators that go on from prepared ones, with their windows, and destroys those. One that
// is not prepared is returned as it is, and so is one that could not be restored: after an error, call it again with the result.
//
// Ranks meet where the file at NCCL_CHECKPOINT_KVS_PATH says, or else at the `goccl serve` where they first met.
func RestoreCheckpoint(ctx context.Context, comms ...*Comm) ([]*Comm, error) {
	next := slices.Clone(comms)
	done, err := change(comms...)
	if err != nil {
		return next, err
	}
	defer done()
	r := new(restoration)
	if r.settings, err = config.Load(); err != nil {
		return next, err
	}
	if slices.ContainsFunc(comms, func(c *Comm) bool { return c.prepared && c.size > 1 }) {
		if err := r.findPlace(); err != nil {
			return next, err
		} else if r.board != nil {
			defer r.board.Close()
		}
	}
	r.deadline = time.Now().Add(r.settings.RestoreTimeout)
	defer func() { // last, since other threads may call the old ones until this returns
		for i, c := range comms {
			if next[i] != c {
				_ = c.Destroy() // it has no calls
			}
		}
	}()
	return next, inOrder(comms, func(i int, c *Comm) error {
		if failure := c.failure.Err(); !c.prepared || c.closing.Load() || errors.Is(failure, fault.Aborted) {
			return nil
		} else if failure != nil {
			return fault.Wrap(fault.System, failure, "communicator %s cannot be restored, and must be destroyed", c.label())
		}
		restored, err := r.restore(ctx, c)
		if err != nil {
			cause := fault.Wrap(fault.System, err, "rank %d cannot restore communicator %s", c.rank, c.label())
			cause.Message = strings.NewReplacer("GOCCL_INIT_TIMEOUT", config.RestoreTimeout, control.SameID, "restores").Replace(cause.Message)
			return cause
		}
		if next[i] = restored; c.suspended {
			return restored.Suspend(ctx)
		}
		return nil
	})
}

// restoration is one call of RestoreCheckpoint.
type restoration struct {
	settings config.Settings
	deadline time.Time
	board    *bulletin.Board // or
	server   string
}

func (r *restoration) findPlace() error {
	place, err := r.settings.RestorePlace()
	if strings.HasPrefix(place, "goccl://") {
		r.server = place
	} else if place != "" {
		r.board, err = bulletin.Open(place)
	}
	if err != nil {
		return fault.Wrap(fault.InvalidArgument, err, "%s=%q", config.RestoreFile, r.settings.RestoreFile)
	}
	return nil
}

func (r *restoration) restore(ctx context.Context, c *Comm) (*Comm, error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(c.life, stop)()
	reunion := c.group.Load().Reunion()
	limited, cancel := context.WithDeadline(ctx, r.deadline)
	defer cancel()
	switch server := cmp.Or(r.server, c.served.Address()); {
	case c.size == 1 || r.board != nil && c.rank == 0:
		m, notice, err := reunion.Host(r.settings)
		if err != nil {
			return nil, err
		}
		defer m.Close()
		if c.size > 1 {
			takeDown, err := r.board.Post(limited, reunion.Key(), notice)
			if err != nil {
				return nil, r.explain(ctx, err)
			}
			defer takeDown()
		}
		return r.join(ctx, c, m)
	case r.board != nil:
		return r.follow(ctx, limited, c, reunion)
	case server == "":
		return nil, fault.New(fault.InvalidUsage, "the ranks have no place to meet: set %s to a file that holds a Redis's host:port",
			config.RestoreFile)
	default:
		id, err := control.ServedID(server, "restore "+reunion.Key())
		if err != nil {
			return nil, err
		}
		m, err := id.Open(ctx, c.rank, r.remaining())
		if err != nil {
			return nil, err
		}
		defer m.Close()
		return r.join(ctx, c, m)
	}
}

// follow goes where rank 0's notice says. One that a killed rank 0 has left leads nowhere, and is then replaced.
func (r *restoration) follow(ctx, limited context.Context, c *Comm, reunion control.Reunion) (*Comm, error) {
	var unreached error
	for notice := ""; ; {
		var err error
		if notice, err = r.board.Await(limited, reunion.Key(), notice); err != nil {
			return nil, cmp.Or(unreached, r.explain(ctx, err))
		}
		m, err := reunion.Meeting(notice)
		if err != nil {
			return nil, fault.Wrap(fault.System, err, "%v", r.board)
		}
		attempt, cancel := context.WithCancel(ctx)
		tried := notice
		fault.Go(c.logPanic, func() {
			if _, err := r.board.Await(attempt, reunion.Key(), tried); err == nil {
				cancel()
			}
		})
		next, err := r.join(attempt, c, m)
		if cancel(); err == nil || m.Reached || ctx.Err() != nil {
			return next, err
		}
		unreached = fault.Wrap(fault.Timeout, err, "rank 0 is not where %v says", r.board)
	}
}

func (r *restoration) explain(ctx context.Context, err error) error {
	switch {
	case ctx.Err() != nil:
		return fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting for %v", r.board)
	case errors.Is(err, bulletin.ErrAbsent):
		return fault.New(fault.Timeout, "rank 0 did not come to %v within %s, %v", r.board, config.RestoreTimeout, r.settings.RestoreTimeout)
	case errors.Is(err, fault.Timeout):
		return fault.Wrap(fault.Timeout, err, "within %s, %v", config.RestoreTimeout, r.settings.RestoreTimeout)
	default:
		return err
	}
}

// remaining gives a meeting what is left of the timeout.
func (r *restoration) remaining() config.Settings {
	settings := r.settings
	settings.InitTimeout = max(time.Until(r.deadline).Round(watchEvery), watchEvery)
	return settings
}

func (r *restoration) join(ctx context.Context, c *Comm, m *control.Meeting) (*Comm, error) {
	settings := r.remaining()
	next, err := c.successor(r.settings)
	if err != nil {
		return nil, err
	}
	if next.served = cmp.Or(m.Served, c.served); r.board != nil {
		next.served = control.Served{} // the job may have moved away from it
	}
	if err := next.join(ctx, m, &settings); err != nil {
		return nil, err
	}
	// A rank that went on while another had failed to connect could not try again with it.
	if _, err := next.confer(context.WithoutCancel(ctx), "restore", nil); err != nil {
		next.close()
		return nil, err
	}
	return next, nil
}
