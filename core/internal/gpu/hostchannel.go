package gpu

// This file carries the data of one-sided calls between ranks that cannot reach each other's GPU memory.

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

// hostChannel is an rma.HostChannel. It has a host.Comm of its own, since it always has a receive posted, which the monitor must not
// take for a call.
type hostChannel struct{ *host.Comm }

const envelopeTag, payloadTag = 0, 1

func (c *Comm) connectHostChannel(ctx context.Context, mesh Mesh, planner *plan.Planner) (rma.HostChannel, error) {
	var ch hostChannel
	open := mesh.WithLinks(func([]transport.Link) { ch.Comm = c.params.NewHostComm(func() {}) })
	if !open {
		return nil, fault.ErrDestroyed
	}
	notes, err := c.allGatherForRMA(ctx, binary.LittleEndian.AppendUint32(nil, ch.Name()))
	names := make([]uint32, len(notes))
	for rank, note := range notes {
		_, _ = binary.Decode(note, binary.LittleEndian, &names[rank]) // the ranks have just agreed to send it
	}
	if err == nil {
		open = mesh.WithLinks(func(links []transport.Link) { ch.Connect(links, names, planner) })
	}
	if !open {
		err = fault.ErrDestroyed
	}
	if err != nil {
		ch.Close()
		return nil, err
	}
	return ch, nil
}

func (ch hostChannel) message(kind call.Kind, rank int, tag int32, data []byte) *host.Task {
	t := &host.Task{Call: call.Call{Signature: call.Signature{Kind: kind, Count: int64(len(data)), Type: reduce.Uint8, Root: int32(rank), Tag: tag, CUDA: true}}}
	if block := (call.Block{Addr: unsafe.Pointer(&data[0]), Count: len(data)}); kind == call.Send {
		t.In.First = block
	} else {
		t.Out.First = block
	}
	t.Bind(ch.Comm)
	return t
}

func (ch hostChannel) Send(rank int, envelope, payload []byte) error {
	first := ch.message(call.Send, rank, envelopeTag, envelope)
	if len(payload) == 0 {
		return runTasks(first)
	}
	return runTasks(first, ch.message(call.Send, rank, payloadTag, payload))
}

func (ch hostChannel) ReceiveEnvelope(into []byte) (int, error) {
	t := ch.message(call.Recv, call.AnyRank, envelopeTag, into)
	err := runTasks(t)
	return t.Source(), err
}

func (ch hostChannel) ReceivePayload(rank int, into []byte) error {
	return runTasks(ch.message(call.Recv, rank, payloadTag, into))
}

func runTasks(tasks ...*host.Task) error {
	_ = host.Run(context.Background(), tasks) // only its context could make it fail
	return tasks[len(tasks)-1].Err()          // a failure ends them all
}
