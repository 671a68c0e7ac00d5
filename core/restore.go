package core

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"goccl/core/internal/bulletin"
	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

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
	r.deadline = clock.Now().Add(r.settings.RestoreTimeout)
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
		next[i] = restored
		if c.suspended {
			return restored.Suspend(ctx)
		}
		return nil
	})
}

// restoration is one call of RestoreCheckpoint.
type restoration struct {
	settings config.Settings
	deadline clock.Time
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
	limited, cancel := clock.WithDeadline(ctx, r.deadline)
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
		cancel()
		if err == nil || m.Reached || ctx.Err() != nil {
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
	settings.InitTimeout = max(clock.Until(r.deadline).Round(watchEvery), watchEvery)
	return settings
}

func (r *restoration) join(ctx context.Context, c *Comm, m *control.Meeting) (*Comm, error) {
	settings := r.remaining()
	next, err := c.successor(r.settings)
	if err != nil {
		return nil, err
	}
	next.served = cmp.Or(m.Served, c.served)
	if r.board != nil {
		next.served = control.Served{} // the job may have moved away from it
	}
	if err := next.join(ctx, m, &settings); err != nil {
		return nil, err
	}
	// A rank that went on while another had failed to connect could not try again with it.
	if _, err := next.confer(clock.WithoutCancel(ctx), "restore", nil); err != nil {
		next.close()
		return nil, err
	}
	return next, nil
}
