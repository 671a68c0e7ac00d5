package host

import (
	"testing"
	"time"
	"unsafe"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// loopback is a link from a rank to itself, for small frames. It counts how often it is asked for a frame or for room.
type loopback struct {
	transport.Link
	frames  []transport.Frame
	room    int
	staging [transport.InlineSize]byte
	asked   int
}

func (l *loopback) Reserve(int) (transport.Slot, bool) {
	l.asked++
	return transport.Slot{Addr: unsafe.Pointer(&l.staging)}, l.room > 0
}

func (l *loopback) Send(h transport.Header, _ transport.Slot, n int) {
	l.room--
	l.frames = append(l.frames, transport.Frame{Header: h, Len: n, Inline: l.staging})
}

func (l *loopback) Receive(f *transport.Frame) bool {
	l.asked++
	if len(l.frames) == 0 {
		return false
	}
	*f, l.frames = l.frames[0], l.frames[1:]
	return true
}

type silentDoorbell struct{}

func (silentDoorbell) Arm() uint32                { return 0 }
func (silentDoorbell) Wait(uint32, time.Duration) {}
func (silentDoorbell) Ring()                      {}

// asksPerMessage has a send and a receive wait on each of so many communicators, and then makes room for one message at a time.
// The test makes the engine's passes itself, so the count does not depend on timing.
func asksPerMessage(t *testing.T, groups int) int {
	e, link := NewEngine(silentDoorbell{}), new(loopback)
	defer e.Close()
	planner := plan.NewPlanner(plan.Cluster{Hosts: []int32{0}}, plan.Rules{})
	sent, received := make([]int32, groups), make([]int32, groups)
	for i := range groups {
		c := e.NewComm(Params{Size: 1, Log: zap.NewNop(), Failure: new(fault.Latch), Stalled: func() {}})
		c.Connect([]transport.Link{link}, []uint32{c.Name()}, planner)
		sent[i] = int32(i + 1)
		for _, kind := range []call.Kind{call.Recv, call.Send} {
			task := &Task{Call: call.Call{Signature: call.Signature{Kind: kind, Count: 1, Type: reduce.Int32}}}
			task.In.First = call.Block{Addr: unsafe.Pointer(&sent[i]), Count: 1}
			task.Out.First = call.Block{Addr: unsafe.Pointer(&received[i]), Count: 1}
			task.Bind(c)
			c.submit(task)
		}
	}
	for range groups {
		link.room++
		for range spinPolls {
			e.pass()
		}
	}
	for i := range groups {
		if received[i] != sent[i] || e.busy() {
			t.Fatalf("group %d of %d received %d; the engine is busy: %v", i, groups, received[i], e.busy())
		}
	}
	return link.asked / groups
}

func TestAMessageCostsNoMoreAmongTenTimesTheWaitingGroups(t *testing.T) {
	few, many := asksPerMessage(t, 200), asksPerMessage(t, 2000)
	if many > 2*few {
		t.Errorf("a message asks its link %d times among 200 groups, and %d times among 2,000", few, many)
	}
}
