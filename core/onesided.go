package core

// This file joins one-sided calls on CUDA memory to their communicator.

import (
	"context"
	"encoding/binary"
	"slices"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu"
	"goccl/core/internal/gpu/onesided"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
)

func (c *Comm) newOneSided(g *gpu.Comm, cards []card, planner *plan.Planner) *onesided.Comm {
	team := onesided.TeamOf(c.rank, planner.Hosts)
	if slices.ContainsFunc(cards, func(c card) bool { return c.NoP2P }) {
		team = onesided.Team{First: c.rank, Size: 1}
	}
	return onesided.New(onesided.Params{
		Rank: c.rank, Size: c.size, Team: team, GPU: g, Timeout: c.timeout, Watch: c.watchdog.arm, Fail: c.fail, Err: c.failure.Err,
		Confer: func(ctx context.Context, note []byte) ([][]byte, error) {
			return c.confer(ctx, "sharing of CUDA memory", note)
		},
		Connect: func(ctx context.Context) (onesided.Wire, error) { return c.connectWire(ctx, planner) },
		Departed: func(rank int) onesided.Departure {
			if d := c.departures.first([]int{rank}); d != nil {
				return onesided.Departure{Learned: d.learned, Orderly: d.farewell != nil && d.farewell.Failure == nil}
			}
			return onesided.Departure{}
		},
	})
}

// wire is a host path of its own, since it always has a receive posted, which the watchdog must not take for a call.
type wire struct{ *host.Comm }

const envelopeTag, payloadTag = 0, 1

func (c *Comm) connectWire(ctx context.Context, planner *plan.Planner) (onesided.Wire, error) {
	var w wire
	if !c.whileLinked(func() { w.Comm = c.newHostComm(true, func() {}) }) {
		return nil, errDestroyed
	}
	notes, err := c.confer(ctx, "sharing of CUDA memory", binary.LittleEndian.AppendUint32(nil, w.Name()))
	names := make([]uint32, len(notes))
	for rank, note := range notes {
		_, _ = binary.Decode(note, binary.LittleEndian, &names[rank]) // the ranks have just agreed to send it
	}
	if err == nil && !c.whileLinked(func() { w.Connect(c.links, names, planner) }) {
		err = errDestroyed
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (c *Comm) whileLinked(f func()) bool {
	c.linksMu.RLock()
	defer c.linksMu.RUnlock()
	if !c.unlinked {
		f()
	}
	return !c.unlinked
}

func (w wire) message(kind Kind, rank int, tag int32, data []byte) *host.Task {
	t := &host.Task{Call: call.Call{Signature: call.Signature{Kind: kind, Count: int64(len(data)), Type: Uint8, Root: int32(rank), Tag: tag, CUDA: true}}}
	if block := (call.Block{Addr: unsafe.Pointer(&data[0]), Count: len(data)}); kind == Send {
		t.In.First = block
	} else {
		t.Out.First = block
	}
	t.Bind(w.Comm)
	return t
}

func runTasks(tasks ...*host.Task) error {
	_ = host.Run(context.Background(), tasks) // only its context could make it fail
	return tasks[len(tasks)-1].Err()          // a failure ends them all
}

func (w wire) Send(rank int, envelope, payload []byte) error {
	first := w.message(Send, rank, envelopeTag, envelope)
	if len(payload) == 0 {
		return runTasks(first)
	}
	return runTasks(first, w.message(Send, rank, payloadTag, payload))
}

func (w wire) ReceiveEnvelope(into []byte) (int, error) {
	t := w.message(Recv, AnyRank, envelopeTag, into)
	err := runTasks(t)
	return t.Source(), err
}

func (w wire) ReceivePayload(rank int, into []byte) error {
	return runTasks(w.message(Recv, rank, payloadTag, into))
}

// sidedCall is a one-sided call on CUDA memory, in a group.
type sidedCall struct {
	comm *Comm
	call *call.Call
	op   *onesided.Op
}

// startOnGPU starts a group's calls on CUDA memory, with others in the middle: puts must precede whatever waits.
func (g *Group) startOnGPU(others func() error) error {
	for _, s := range g.sided {
		if err := s.comm.oneSided.Load().Admit(s.call); err != nil {
			return enqueued([]*Comm{s.comm}, err)
		}
	}
	for i := range g.sided {
		s := &g.sided[i]
		var err error
		s.op, err = s.comm.oneSided.Load().Start(s.call)
		if err = enqueued([]*Comm{s.comm}, err); err != nil {
			return err
		}
	}
	if len(g.gpuRequests) == 0 {
		return nil
	}
	err := others()
	for i := 0; err != nil && i < len(g.sided); i++ { // they cannot be taken back
		g.sided[i].comm.fail(fault.New(fault.CUDA, "a group's one-sided calls had begun when another of its calls failed: %s", fault.From(err).Message))
	}
	return err
}

func (s sidedCall) join(ctx context.Context, stream uintptr) error {
	return enqueued([]*Comm{s.comm}, s.op.Join(ctx, cuda.Stream(stream)))
}
