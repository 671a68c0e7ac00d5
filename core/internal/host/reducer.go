package host

// This file lets a schedule use reducing servers as if they were one more rank. Their channel has a link that only hands tiles over, so the
// steps run as any others do. It needs no credit, since a lane waits for its results before it sends more.

import (
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/transport"
)

// Reducer has tiles summed elsewhere. It rings the engine's doorbell when it has a result. Its methods are called under the engine's
// lock, and must not block.
type Reducer interface {
	// Submit takes over a tile.
	Submit(Tile)

	// Result returns the next one, if any. Those of one lane come in the order of their tiles.
	Result() (Result, bool)

	// Waits lists the other ranks that submit tiles. While the tiles are at a server, one that has finished the call is not needed any more.
	Waits() (ranks []int, atServer bool)
}

// Tile is one rank's input of a sum.
type Tile struct {
	Lane    int
	Call    transport.Header // equal on all ranks, unless they have made different calls
	Type    reduce.Type
	Op      reduce.Op
	Count   int
	Partial bool // the data is accumulators
	Data    []byte
}

// Result is the sum of a tile, or says that a Rank has made another Call.
type Result struct {
	Lane    int
	Call    transport.Header
	Data    []byte // read only
	Differs bool
	Rank    int
}

// UseReducer follows Connect, on a rank whose schedules may name the servers.
func (c *Comm) UseReducer(r Reducer) {
	e := c.engine
	e.lock()
	defer e.mu.Unlock()
	ch := &channel{comm: c, rank: c.Size, id: e.nextChannel}
	ch.lanes, ch.port = ch.firstLanes[:], e.attach(&reducerLink{r, ch})
	e.channels[ch.id] = ch
	e.nextChannel++
	c.reducer, c.servers = r, ch
}

// channelTo takes a rank, or the number that stands for the servers.
func (c *Comm) channelTo(peer int) *channel {
	if peer == c.Size {
		return c.servers
	}
	return &c.channels[peer]
}

// submitTile takes the place of sending a slot.
func (r *runner) submitTile(l *lane, s *step, slot transport.Slot, n, bytes int) {
	h := r.header
	h.channel = 0
	r.comm.reducer.Submit(Tile{
		Lane: l.number, Call: h.wire(), Type: h.typ, Op: h.op, Count: n, Partial: s.Action == plan.Accumulate,
		Data: unsafe.Slice((*byte)(slot.Addr), bytes),
	})
}

// reducerLink is a Reducer's results as frames. Its slots are the garbage collector's, since the Reducer keeps them for a while.
type reducerLink struct {
	reducer Reducer
	channel *channel
}

func (l *reducerLink) Reserve(n int) (transport.Slot, bool) {
	return transport.Slot{Addr: unsafe.Pointer(unsafe.SliceData(make([]byte, n)))}, true
}

func (l *reducerLink) Receive(f *transport.Frame) bool {
	r, ok := l.reducer.Result()
	if !ok {
		return false
	}
	f.Header, f.Len, f.Slot.Addr = r.Call, len(r.Data), unsafe.Pointer(unsafe.SliceData(r.Data))
	copy(f.Inline[:], r.Data)
	h, c := (*header)(unsafe.Pointer(&f.Header)), l.channel.comm
	h.channel = l.channel.id
	if r.Differs && !c.ended {
		theirs := call.Record{Signature: h.signature(c), Rank: r.Rank, Seq: c.widen(h.seq)}
		ours, made := c.recordOf(theirs.Seq)
		if !made {
			ours, _ = c.recordOf(c.completed + 1)
		}
		c.fail(call.Mismatch(ours, theirs))
	}
	return true
}

// Send is given only credit, which the servers do not need.
func (l *reducerLink) Send(transport.Header, transport.Slot, int) {}

func (l *reducerLink) Release(transport.Slot) {}
func (l *reducerLink) Dead() bool             { return false }
func (l *reducerLink) Close()                 {}
