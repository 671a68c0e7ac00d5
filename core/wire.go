package core

// This file carries the one-sided calls on CUDA memory that go through the host path.

import (
	"context"
	"encoding/binary"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/gpu/rma"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
)

// wire is a host path of its own, since it always has a receive posted, which the watchdog must not take for a call.
type wire struct{ *host.Comm }

const envelopeTag, payloadTag = 0, 1

func (c *Comm) connectWire(ctx context.Context, planner *plan.Planner) (rma.Wire, error) {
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
