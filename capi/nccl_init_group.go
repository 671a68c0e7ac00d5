package main

import (
	"context"

	"github.com/pkg/errors"

	"goccl/core"
)

// shareSystemErrors makes the inits that have the same id fail together. If the system refuses one of them a thread, a
// descriptor or memory, that one never reaches the rendezvous. The others then get its error, and do not wait for it
// until their timeout.
func shareSystemErrors(requests []*commRequest) {
	byID := map[core.UniqueID]*initGroup{}
	for _, r := range requests {
		if r.parent != nil {
			continue
		}
		if byID[r.id] == nil {
			s := new(initGroup)
			s.failed, s.fail = context.WithCancelCause(context.Background())
			byID[r.id] = s
		}
		r.create = byID[r.id].watch(r.create)
	}
}

// initGroup is shared by the inits of one communicator. The first system error among them cancels failed, and is its
// cause.
type initGroup struct {
	failed context.Context
	fail   context.CancelCauseFunc
}

func (s *initGroup) watch(create initFunc) initFunc {
	return func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stop := context.AfterFunc(s.failed, cancel)
		defer stop()
		joined, err := create(ctx, cfg)
		if errors.Is(err, core.ErrSystem) {
			s.fail(err)
		}
		if err != nil && s.failed.Err() != nil {
			return nil, context.Cause(s.failed)
		}
		return joined, err
	}
}
