package host

import (
	"testing"
	"unsafe"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// unacknowledged takes frames that never leave.
type unacknowledged struct {
	transport.Remote
	staging [transport.InlineSize]byte
	sent    int
}

func (l *unacknowledged) Reserve(int) (transport.Slot, bool) {
	return transport.Slot{Addr: unsafe.Pointer(&l.staging)}, true
}
func (l *unacknowledged) Send(transport.Header, transport.Slot, int)                     { l.sent++ }
func (l *unacknowledged) SendFrom(transport.Header, transport.Slot, unsafe.Pointer, int) { l.sent++ }
func (l *unacknowledged) Receive(*transport.Frame) bool                                  { return false }
func (l *unacknowledged) Flush()                                                         {}
func (l *unacknowledged) Pending() int                                                   { return l.sent }

// The monitor fails a call that Waiting still lists after its peer has gone.
func TestACallNeedsNoAcknowledgementFromARankThatIsDone(t *testing.T) {
	for kind, root := range map[call.Kind]int32{call.Broadcast: 0, call.Send: 1} {
		e, done, value := NewEngine(silentDoorbell{}), false, int32(7)
		c := e.NewComm(Params{Size: 2, Log: zap.NewNop(), Failure: new(fault.Latch), Stalled: func() {}, IsDone: func(int) bool { return done }})
		planner := plan.NewPlanner(plan.Cluster{Hosts: []int32{0, 1}, Network: plan.Loopback}, plan.Rules{})
		c.Connect([]transport.Link{new(loopback), new(unacknowledged)}, []uint32{c.Name(), c.Name()}, planner)
		task := &Task{Call: call.Call{Signature: call.Signature{Kind: kind, Root: root, Count: 1, Type: reduce.Int32}}}
		task.In.First = call.Block{Addr: unsafe.Pointer(&value), Count: 1}
		task.Out.First = task.In.First
		task.Bind(c)
		c.submit(task)
		for range spinPolls {
			e.pass()
		}
		for _, done = range []bool{false, true} {
			if waiting := c.Waiting(nil); (len(waiting) == 0) != done {
				t.Errorf("%v, with the peer done: %v; %d calls wait", kind, done, len(waiting))
			}
		}
		e.Close()
	}
}
