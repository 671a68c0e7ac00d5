package gpu

// This file carries the one-sided calls on CUDA memory that go through the host path.

import (
	"context"
	"encoding/binary"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// wire is a host path of its own, since it always has a receive posted, which the watchdog must not take for a call.
type wire struct{ *host.Comm }

const envelopeTag, payloadTag = 0, 1

func (c *Comm) connectWire(ctx context.Context, mesh Mesh, planner *plan.Planner) (rma.Wire, error) {
	var w wire
	if !mesh.WithLinks(func([]transport.Link) { w.Comm = c.params.NewHostComm(func() {}) }) {
		return nil, fault.ErrDestroyed
	}
	notes, err := c.params.Members.AllGather(ctx, "sharing of CUDA memory", binary.LittleEndian.AppendUint32(nil, w.Name()))
	names := make([]uint32, len(notes))
	for rank, note := range notes {
		_, _ = binary.Decode(note, binary.LittleEndian, &names[rank]) // the ranks have just agreed to send it
	}
	if err == nil && !mesh.WithLinks(func(links []transport.Link) { w.Connect(links, names, planner) }) {
		err = fault.ErrDestroyed
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (w wire) message(kind call.Kind, rank int, tag int32, data []byte) *host.Task {
	t := &host.Task{Call: call.Call{Signature: call.Signature{Kind: kind, Count: int64(len(data)), Type: reduce.Uint8, Root: int32(rank), Tag: tag, CUDA: true}}}
	if block := (call.Block{Addr: unsafe.Pointer(&data[0]), Count: len(data)}); kind == call.Send {
		t.In.First = block
	} else {
		t.Out.First = block
	}
	t.Bind(w.Comm)
	return t
}

func (w wire) Send(rank int, envelope, payload []byte) error {
	first := w.message(call.Send, rank, envelopeTag, envelope)
	if len(payload) == 0 {
		return runTasks(first)
	}
	return runTasks(first, w.message(call.Send, rank, payloadTag, payload))
}

func (w wire) ReceiveEnvelope(into []byte) (int, error) {
	t := w.message(call.Recv, call.AnyRank, envelopeTag, into)
	err := runTasks(t)
	return t.Source(), err
}

func (w wire) ReceivePayload(rank int, into []byte) error {
	return runTasks(w.message(call.Recv, rank, payloadTag, into))
}
