package main

import (
	"context"

	"github.com/pkg/errors"

	"goccl/core"
)

// failTogether links the inits of a group that have one id. If the system refuses one of them a thread, a descriptor or
// memory, it never reaches the rendezvous, and the others would wait for it until their timeout. They get its error instead.
func failTogether(births []*birth) {
	byID := map[core.UniqueID]*siblings{}
	for _, b := range births {
		if b.parent != nil {
			continue
		}
		if byID[b.id] == nil {
			s := new(siblings)
			s.refused, s.refuse = context.WithCancelCause(context.Background())
			byID[b.id] = s
		}
		b.create = byID[b.id].watch(b.create)
	}
}

// siblings are the inits of one communicator. The cause of refused is the first refusal that any of them met.
type siblings struct {
	refused context.Context
	refuse  context.CancelCauseFunc
}

func (s *siblings) watch(create maker) maker {
	return func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stop := context.AfterFunc(s.refused, cancel)
		defer stop()
		joined, err := create(ctx, cfg)
		if errors.Is(err, core.ErrSystem) {
			s.refuse(err)
		}
		if err != nil && s.refused.Err() != nil {
			return nil, context.Cause(s.refused)
		}
		return joined, err
	}
}
