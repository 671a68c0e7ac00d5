package member

// This file is how ranks ask each other about their state, over the control plane. Nothing here is on the data path.

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"goccl/core/internal/backoff"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// AnswerWithin is how long a rank has to answer before a report calls it stopped.
const AnswerWithin = time.Second

// Reply is the result of a question. Both fields are nil if the rank has exited or is unresponsive, or if the asker gave up.
type Reply struct {
	Answer *wire.Answer
	Final  *FinalStatus // stands for the answer of a rank that has left
}

// Silent reports whether the reply has nothing.
func (r Reply) Silent() bool { return r.Answer == nil && r.Final == nil }

// Acknowledgement answers a question that asks for no information.
func Acknowledgement() *wire.Answer {
	return &wire.Answer{Kind: &wire.Answer_Acknowledged{Acknowledged: new(wire.Empty)}}
}

// Ask puts a question to a rank, which may be this one. It waits for as long as ctx lets it and the rank may still answer.
func (v *View) Ask(ctx context.Context, rank int, q *wire.Question) Reply {
	if rank == v.Rank {
		return Reply{Answer: v.answer(rank, q)}
	}
	text := wire.Marshal(q)
	var pace backoff.Backoff
	for {
		if d := v.Departures().Of(rank); d != nil {
			return Reply{Final: d.Final}
		}
		if encoded, err := v.control().Ask(ctx, rank, text); err == nil {
			answer := new(wire.Answer)
			if proto.Unmarshal(encoded, answer) != nil || answer.GetKind() == nil {
				return Reply{}
			}
			return Reply{Answer: answer}
		}
		// A rank can stop answering before its departure is known here, so try again until it is.
		if v.Unresponsive(rank) || v.HasLeft() || !pace.Wait(ctx) {
			return Reply{}
		}
	}
}

func (v *View) answer(from int, q *wire.Question) *wire.Answer {
	if q.GetPing() != nil {
		return Acknowledgement()
	}
	return v.hooks.Answer(from, q)
}

// AskBriefly is Ask with a limit of AnswerWithin.
func (v *View) AskBriefly(ctx context.Context, rank int, q *wire.Question) Reply {
	ctx, cancel := clock.WithTimeout(ctx, AnswerWithin)
	defer cancel()
	return v.Ask(ctx, rank, q)
}

// AskAll is AskBriefly for several ranks at once.
func (v *View) AskAll(ctx context.Context, ranks []int, q *wire.Question) []Reply {
	replies := make([]Reply, len(ranks))
	v.InParallel(len(ranks), func(i int) { replies[i] = v.AskBriefly(ctx, ranks[i], q) })
	return replies
}

// InParallel calls f(0) to f(n-1), a few hundred at a time. It is for asking many ranks.
func (v *View) InParallel(n int, f func(i int)) {
	var asking errgroup.Group
	asking.SetLimit(256)
	for i := range n {
		asking.Go(fault.Guard(func() error {
			f(i)
			return nil
		}))
	}
	if panicked := asking.Wait(); panicked != nil {
		v.LogError(panicked)
	}
}

// Ping finds out whether a rank can be reached.
func (v *View) Ping(ctx context.Context, rank int) Reply {
	return v.Ask(ctx, rank, &wire.Question{Kind: &wire.Question_Ping{Ping: new(wire.Empty)}})
}

// AskToCallBack gives a rank a request for the network of the link to it. It does not block.
func (v *View) AskToCallBack(rank int, request []byte) {
	const patience = 5 * time.Second // The network asks again anyway.
	fault.Go(v.LogError, func() {
		ctx, cancel := clock.WithTimeout(context.Background(), patience)
		defer cancel()
		v.Ask(ctx, rank, &wire.Question{Kind: &wire.Question_CallBack{CallBack: request}})
	})
}

// Wake asks a rank to take in this one's puts, which it may not be looking for. It does not block.
func (v *View) Wake(rank int) {
	if _, asking := v.waking.LoadOrStore(rank, nil); asking {
		return
	}
	fault.Go(v.Fail, func() {
		defer v.waking.Delete(rank)
		v.Ask(v.Life(), rank, &wire.Question{Kind: &wire.Question_Wake{Wake: new(wire.Empty)}})
	})
}
