package recovery

// After a checkpoint any rank may have a new address, so the ranks need a third place to find each other. That is a Redis, in which
// rank 0 posts its address, or a `goccl serve`.

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/redisstore"
	"goccl/internal/clock"
)

// Restorable is a communicator as Restore sees it.
type Restorable interface {
	// Pause is that of the communicator that was prepared.
	Pause() *Pause

	// Reconnection is the same on all of its ranks.
	Reconnection() control.Reconnection

	// Rejoin makes the communicator that goes on from it, and returns that one's Pause. It may be called again after an error.
	Rejoin(ctx context.Context, r Rejoin) (*Pause, error)

	// Finish destroys the old communicator if Rejoin has succeeded. It comes once all have been tried, since other threads may use
	// the old ones until then.
	Finish()
}

// Rejoin is where and how a restored communicator forms.
type Rejoin struct {
	At       *control.Rendezvous
	Settings config.Settings
	Within   time.Duration  // what is left of the time to restore
	Served   control.Served // the server that `goccl status` can ask from now on, if any
}

// Restore replaces each communicator that is prepared. After an error, some may have been replaced.
func Restore(ctx context.Context, comms []Restorable) error {
	pauses := make([]*Pause, len(comms))
	for i, c := range comms {
		pauses[i] = c.Pause()
	}
	unlock, err := lock(pauses...)
	if err != nil {
		return err
	}
	defer unlock()
	r := new(restorer)
	if r.settings, err = config.Load(); err != nil {
		return err
	}
	if slices.ContainsFunc(pauses, func(p *Pause) bool { return p.prepared && p.view.Size > 1 }) {
		if err := r.findPlace(); err != nil {
			return err
		}
	}
	if r.redis != nil {
		defer r.redis.Close()
	}
	r.deadline = clock.Now().Add(r.settings.RestoreTimeout)
	err = inOrder(pauses, func(i int, _ *Pause) error { return r.restore(ctx, comms[i]) })
	for _, c := range comms {
		c.Finish()
	}
	return err
}

// restorer is one call of Restore.
type restorer struct {
	settings config.Settings
	deadline clock.Time

	// The settings name at most one of these.
	redis  *redisstore.Store
	server string
}

func (r *restorer) findPlace() error {
	place, err := r.settings.RestoreAddress()
	if strings.HasPrefix(place, "goccl://") {
		r.server = place
	} else if place != "" {
		r.redis, err = redisstore.Open(place)
	}
	if err != nil {
		return fault.Wrap(fault.InvalidArgument, err, "%s=%q", config.RestoreFile, r.settings.RestoreFile)
	}
	return nil
}

func (r *restorer) restore(ctx context.Context, c Restorable) error {
	p := c.Pause()
	view, failure := p.view, p.view.Failure()
	if !p.prepared || view.Closing() || errors.Is(failure, fault.Aborted) {
		return nil
	}
	if failure != nil {
		return fault.Wrap(fault.System, failure, "communicator %s cannot be restored, and must be destroyed", view.Label())
	}
	next, err := r.rejoin(ctx, c)
	if err != nil {
		return fault.Wrap(fault.System, err, "rank %d cannot restore communicator %s", view.Rank, view.Label())
	}
	if p.suspended {
		return next.Suspend(ctx)
	}
	return nil
}

// rejoin finds the rendezvous of a communicator's ranks, and joins it.
func (r *restorer) rejoin(ctx context.Context, c Restorable) (*Pause, error) {
	view := c.Pause().view
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(view.Life(), stop)()
	switch server := cmp.Or(r.server, view.Served.Address()); {
	case view.Size == 1 || r.redis != nil && view.Rank == 0:
		return r.host(ctx, c)
	case r.redis != nil:
		return r.followNotice(ctx, c)
	case server != "":
		return r.joinAtServer(ctx, c, server)
	default:
		return nil, fault.New(fault.InvalidUsage, "the ranks have no place to meet: set %s to a file that holds a Redis's host:port",
			config.RestoreFile)
	}
}

// host serves the rendezvous from this process, and posts a notice of it for any other ranks.
func (r *restorer) host(ctx context.Context, c Restorable) (*Pause, error) {
	at, notice, err := c.Reconnection().Host(r.settings)
	if err != nil {
		return nil, err
	}
	defer at.Close()
	if c.Pause().view.Size > 1 {
		limited, cancel := clock.WithDeadline(ctx, r.deadline)
		defer cancel()
		remove, err := r.redis.Post(limited, c.Reconnection().Key(), notice)
		if err != nil {
			return nil, r.explain(ctx, err)
		}
		defer remove()
	}
	return r.join(ctx, c, at)
}

// followNotice goes where rank 0's notice says. A notice that a killed rank 0 has left behind leads nowhere, so an attempt ends as soon
// as the notice is replaced.
func (r *restorer) followNotice(ctx context.Context, c Restorable) (*Pause, error) {
	limited, cancel := clock.WithDeadline(ctx, r.deadline)
	defer cancel()
	key, tried := c.Reconnection().Key(), ""
	var unreached error
	for {
		notice, err := r.redis.Await(limited, key, tried)
		if err != nil {
			return nil, cmp.Or(unreached, r.explain(ctx, err))
		}
		at, err := c.Reconnection().Open(notice)
		if err != nil {
			return nil, fault.Wrap(fault.System, err, "%v", r.redis)
		}
		attempt, endAttempt := context.WithCancel(ctx)
		c.Pause().view.Go(func() {
			if _, err := r.redis.Await(attempt, key, notice); err == nil {
				endAttempt()
			}
		})
		next, err := r.join(attempt, c, at)
		endAttempt()
		if err == nil || at.Reached || ctx.Err() != nil {
			return next, err
		}
		tried, unreached = notice, fault.Wrap(fault.Timeout, err, "rank 0 is not where %v says", r.redis)
	}
}

func (r *restorer) joinAtServer(ctx context.Context, c Restorable, server string) (*Pause, error) {
	id, err := control.ServedID(server, "restore "+c.Reconnection().Key())
	if err != nil {
		return nil, err
	}
	settings := r.settings
	settings.InitTimeout = r.timeLeft()
	at, err := id.Open(ctx, c.Pause().view.Rank, settings)
	if err != nil {
		return nil, err
	}
	defer at.Close()
	return r.join(ctx, c, at)
}

func (r *restorer) join(ctx context.Context, c Restorable, at *control.Rendezvous) (*Pause, error) {
	at.Purpose = control.Purpose{Action: "restores", Setting: config.RestoreTimeout}
	how := Rejoin{At: at, Settings: r.settings, Within: r.timeLeft()}
	if r.redis == nil { // with a Redis, the job may have moved away from the server at which it first met
		how.Served = cmp.Or(at.Served, c.Pause().view.Served)
	}
	return c.Rejoin(ctx, how)
}

// timeLeft is rounded, since messages show it.
func (r *restorer) timeLeft() time.Duration {
	const unit = 100 * time.Millisecond
	return max(clock.Until(r.deadline).Round(unit), unit)
}

// explain words an error of the Redis store.
func (r *restorer) explain(ctx context.Context, err error) error {
	switch {
	case ctx.Err() != nil:
		return fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting for %v", r.redis)
	case errors.Is(err, redisstore.ErrAbsent):
		return fault.New(fault.Timeout, "rank 0 did not come to %v within %s, %v", r.redis, config.RestoreTimeout, r.settings.RestoreTimeout)
	case errors.Is(err, fault.Timeout):
		return fault.Wrap(fault.Timeout, err, "within %s, %v", config.RestoreTimeout, r.settings.RestoreTimeout)
	default:
		return err
	}
}
