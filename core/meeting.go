package core

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// meeting is a wait for some of a communicator's ranks that is not a call. It is explained like one when it stalls.
type meeting struct {
	what     string // equal on all of them
	ranks    []int
	recovers bool // it is the survivors' own

	since  clock.Time
	cancel context.CancelCauseFunc
}

func forming(ranks []int) string {
	if len(ranks) > maxShown {
		return fmt.Sprintf("the making of a group of %d ranks, from %v", len(ranks), ranks[:maxShown])
	}
	return fmt.Sprint("the making of a group of ranks ", ranks)
}

// meet runs wait while m is listed, so that a stall shows it and the survivors' agreement can end it.
func meet[T any](ctx context.Context, c *Comm, m *meeting, wait func(context.Context) (T, error)) (T, error) {
	ctx, m.cancel = context.WithCancelCause(ctx)
	defer m.cancel(nil)
	m.since = clock.Now()
	c.meetings.Store(m, nil)
	defer c.meetings.Delete(m)
	if c.stallWarning > 0 {
		defer clock.AfterFunc(c.stallWarning, func() {
			fault.Go(c.logPanic, func() { c.warn(ctx, c.waitAt(m)) })
		}).Stop()
	}
	result, err := wait(ctx)
	if failure := c.failure.Err(); err != nil && failure != nil && errors.Is(context.Cause(ctx), failure) {
		return result, c.Err()
	} else if errors.Is(err, fault.RankLost) && !m.recovers {
		c.warnFamily(fault.From(err))
	}
	return result, err
}

// endMeetings is for when the survivors have begun to agree: they would never come, and they need this rank.
func (c *Comm) endMeetings(failure error) {
	for key := range c.meetings.Range {
		if m := key.(*meeting); !m.recovers {
			m.cancel(failure)
		}
	}
}

func (c *Comm) waitAt(m *meeting) *wait {
	w := &wait{Meeting: m.what, Blocks: true, Age: clock.Since(m.since)}
	w.Rank = c.rank
	return c.place(w, slices.DeleteFunc(slices.Clone(m.ranks), func(rank int) bool {
		return rank < 0 || rank >= c.size || rank == c.rank || m.recovers && c.departures.has(rank)
	}))
}

// attend is a meeting of every rank that fares like a call: it ends with the communicator, and its failure ends that.
func attend[T any](ctx context.Context, c *Comm, what string, wait func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.life, func() { cancel(context.Cause(c.life)) })()
	result, err := meet(ctx, c, &meeting{what: what, ranks: c.everyone()}, wait)
	if err != nil {
		failure := fault.Wrap(fault.System, err, "%s of communicator %s failed", what, c.label())
		failure.Message = strings.Replace(failure.Message, control.SameID, "makes this call", 1)
		c.fail(failure)
		return result, c.Err()
	}
	return result, nil
}

// confer is an exchange of notes that the ranks attend.
func (c *Comm) confer(ctx context.Context, purpose string, note []byte) ([][]byte, error) {
	return attend(ctx, c, "a "+purpose, func(ctx context.Context) ([][]byte, error) {
		return c.group.Load().Exchange(ctx, purpose, note, c.initTimeout)
	})
}
