package elastic

// A worker's ranks make collectives of their own within a task, so they must all get the same tasks. But a call on the job's communicator
// can fail on one of them, and succeed on another. So after each such call they agree on the worst that any has seen.

import (
	"context"
	"encoding/binary"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
)

// agreeWithinWorker gives all of the worker's ranks the same obstacle and note, and the same outcome if that is not nil.
func (w *Worker) agreeWithinWorker(ctx context.Context, last *Outcome) error {
	if last == nil {
		last = new(Outcome)
	}
	flag := map[bool]int64{true: 1}
	most, err := w.maxOverRanks(ctx, int64(w.obstacle), int64(w.growth.state()), flag[w.askedToLeave.Load()],
		flag[last.Discarded], int64(last.Busy), last.Step, -last.Step)
	if err != nil {
		return err
	}
	if most[5] != -most[6] {
		return fault.New(fault.Mismatch, "the ranks of this worker have the states of different steps, from %d to %d", -most[6], most[5])
	}
	w.obstacle, w.own.Growth, w.own.Leaving = obstacle(most[0]), growthState(most[1]), most[2] == 1
	last.Discarded, last.Busy = most[3] == 1, time.Duration(most[4])
	return nil
}

func (w *Worker) maxOverRanks(ctx context.Context, values ...int64) ([]int64, error) {
	if w.ranksEach == 1 {
		return values, nil
	}
	own, _ := binary.Append(nil, binary.LittleEndian, values) // their size is fixed
	all, err := w.gatherOverRanks(ctx, own)
	for at := 0; at < len(all); at += 8 {
		most := &values[at/8%len(values)]
		*most = max(*most, int64(binary.LittleEndian.Uint64(all[at:])))
	}
	return values, err
}

func (w *Worker) gatherOverRanks(ctx context.Context, own []byte) ([]byte, error) {
	all, err := w.Ranks.AllGather(ctx, own)
	if err != nil {
		return nil, fault.Wrap(fault.RankLost, err, "this worker cannot go on without all of its ranks")
	}
	return all, nil
}

// shareInvitation has the worker's first rank ask to join, and gives the others its result and the worker's id.
func (w *Worker) shareInvitation(ctx context.Context, ask func(context.Context) (*wire.Invitation, error)) (*wire.Invitation, error) {
	if w.ranksEach == 1 {
		return ask(ctx)
	}
	var text []byte
	var code fault.Code
	if w.place == 0 {
		invitation, err := ask(ctx)
		answer := &wire.LeaseAnswer{Invitation: invitation, Waiting: []uint64{w.own.ID}}
		if err != nil {
			code, answer.Refusal = fault.From(err).Code, []byte(fault.From(err).Message)
		}
		text, _ = proto.Marshal(answer) // It has no text that could be invalid.
	}
	most, err := w.maxOverRanks(ctx, int64(len(text)), int64(code))
	if err != nil {
		return nil, err
	}
	all, err := w.gatherOverRanks(ctx, slices.Concat(text, make([]byte, int(most[0])-len(text))))
	if err != nil {
		return nil, err
	}
	var answer wire.LeaseAnswer
	if err := proto.Unmarshal(all[:most[0]], &answer); err != nil {
		return nil, fault.Wrap(fault.Internal, err, "the invitation cannot be read")
	}
	if most[1] != 0 {
		return nil, fault.New(fault.Code(most[1]), "%s", answer.GetRefusal())
	}
	w.own.ID = answer.GetWaiting()[0]
	return answer.GetInvitation(), nil
}

// watchOwnRanks leaves a communicator once that has lost another rank of this worker. This rank may be waiting for the lost one in a
// task, and the other workers must not wait for it meanwhile.
func (w *Worker) watchOwnRanks(c Comm) (stop func()) {
	const every = 50 * time.Millisecond
	if w.ranksEach == 1 {
		return func() {}
	}
	ctx, stop := context.WithCancel(context.Background())
	ranks := w.ranksOf([]int{c.Rank() / w.ranksEach})
	w.background.Go(func() {
		for ; ctx.Err() == nil; sleep(ctx, every) {
			if slices.ContainsFunc(ranks, c.HasLost) {
				c.Abort()
				return
			}
		}
	})
	return stop
}
