package collnet

import (
	"context"
	"encoding/binary"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sync/errgroup"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/host"
	"goccl/core/internal/reduce"
)

// members carries messages between the members, over the communicator's own links. Its methods block, and are safe for concurrent use.
// Messages with one tag arrive in order.
type members struct {
	comm  *host.Comm // of its own, so that no user's call can meet these
	ranks []int      // by member
	own   int        // this rank's place among them
}

// run returns once the message has gone or come, or comm has been aborted.
func (m *members) run(kind call.Kind, member, tag int, data []byte) error {
	t, block := new(host.Task), call.Block{Addr: unsafe.Pointer(unsafe.SliceData(data)), Count: len(data)}
	t.Signature = call.Signature{Kind: kind, Root: int32(m.ranks[member]), Tag: int32(tag), Type: reduce.Uint8, Count: int64(len(data))}
	if kind == call.Send {
		t.In.First = block
	} else {
		t.Out.First = block
	}
	t.Bind(m.comm)
	if err := host.Run(context.Background(), []*host.Task{t}); err != nil {
		return err
	}
	return t.Err()
}

// send takes a value of a fixed size.
func (m *members) send(to, tag int, message any) error {
	data, err := binary.Append(nil, binary.LittleEndian, message)
	if err != nil {
		return errors.WithStack(err)
	}
	return m.run(call.Send, to, tag, data)
}

func (m *members) receive(from, tag int, message any) error {
	data := make([]byte, binary.Size(message))
	if err := m.run(call.Recv, from, tag, data); err != nil {
		return err
	}
	_, err := binary.Decode(data, binary.LittleEndian, message)
	return errors.WithStack(err)
}

func (m *members) sendFrame(to, tag int, f *frame) error {
	if err := m.send(to, tag, f.head); err != nil {
		return err
	}
	return m.run(call.Send, to, tag, f.payload)
}

func (m *members) receiveFrame(from, tag int) (*frame, error) {
	f := new(frame)
	if err := m.receive(from, tag, &f.head); err != nil {
		return nil, err
	}
	f.payload = make([]byte, f.bytes())
	return f, m.run(call.Recv, from, tag, f.payload)
}

// withOthers runs each function for every other member, all at once.
func (m *members) withOthers(fs ...func(member int) error) error {
	var running errgroup.Group
	for member := range m.ranks {
		for _, f := range fs {
			if member != m.own {
				running.Go(fault.Guard(func() error { return f(member) }))
			}
		}
	}
	return running.Wait()
}
