package relay

// Ranks that cannot share a control block relay their calls: each is cut into parts, which are copied to pinned host memory, run
// there by the host path, and copied back. Two buffers take turns, so that copies overlap the network.
//
// A goroutine sees each call through (transfer.go). Who enqueues the copies depends on the call:
//
//   - The caller does, all at once and between waits on flags, for a blocking collective. It need not wait on the host.
//   - The goroutine does, each when it can run at once, for any other call. No order of waits is safe for messages: a
//     peer may take them in any order, and pinned memory is bounded. A join then waits on the host.

import (
	"maps"
	"math/bits"
	"slices"
	"sync/atomic"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	hostplan "goccl/core/internal/plan"
	"goccl/core/internal/trace"
)

// Leg is a call on host memory that stands for a part of a call on CUDA memory, whose signature it has.
type Leg struct {
	call.Call
	Length      int             // of its blocks, if not zero
	Team        hostplan.Team   // the ranks that run it
	BarrierOnly bool            // they only wait for each other
	Progress    *trace.Progress // the whole call's, if that is traced and this moves its data
}

// The bytes in one part. Ranks must agree on them.
const collectivePart, messagePart = 2 << 20, 512 << 10

// relay is a communicator's state on this path.
type relay struct {
	// The device's mu guards these.
	shared device.Pinned     // for collectives, which run one at a time
	tail   cuda.Event        // follows the last collective that its caller enqueued
	spare  [][]device.Pinned // for messages, by the base-2 logarithm of their size
	pins   device.Pins
	yard   yard

	// The communicator's mu guards these.
	flags     *relayFlags            // nil until the first collective
	transfers map[uint64]*transfer   // unfinished, by id
	latest    map[sequence]*transfer // of those
}

// relayFlags is the start of the shared buffer. Whoever waits for a flag lowers it again, so none can wrap around.
type relayFlags struct {
	filled, served [2]relayFlag // by buffer
	ended          relayFlag
	succeeded      atomic.Uint32 // the low bits of the number of the last collective whose every part the host has served
}

type relayFlag struct {
	value, released atomic.Uint32 // one 64-bit word to a stream's wait
	_               [56]byte
}

// area is the bytes of a collective's input, or output, in one part.
func (c *Comm) area() int { return max(collectivePart, c.Size*256) }

const scaleRoom = 64 // before each part's input

// sharedBuffers returns the memory of a collective's two parts.
func (c *Comm) sharedBuffers(d *device.Device) (buffers [2]device.Pinned, err error) {
	r, each := c.relay, scaleRoom+2*c.area()
	if r.shared.Memory == nil {
		if r.shared, err = r.pins.Add(d.Context, device.PageSize+2*each); err != nil {
			return buffers, err
		}
		c.Mu.Lock()
		r.flags = (*relayFlags)(unsafe.Pointer(&r.shared.Memory[0]))
		c.Mu.Unlock()
	}
	return [2]device.Pinned{r.shared.Cut(device.PageSize, each), r.shared.Cut(device.PageSize+each, each)}, nil
}

func (r *relay) address(word *atomic.Uint32) cuda.Ptr {
	return r.shared.Addr + cuda.Ptr(uintptr(unsafe.Pointer(word))-uintptr(unsafe.Pointer(&r.shared.Memory[0])))
}

// borrow returns memory for a message. A receive may keep it for long, so there is always more.
func (r *relay) borrow(d *device.Device, bytes int) (device.Pinned, error) {
	class := bits.Len(uint(max(bytes, device.PageSize) - 1))
	if class < len(r.spare) && len(r.spare[class]) > 0 {
		last := len(r.spare[class]) - 1
		p := r.spare[class][last]
		r.spare[class] = r.spare[class][:last]
		return p, nil
	}
	return r.pins.Add(d.Context, 1<<class)
}

func (r *relay) giveBack(p device.Pinned) {
	class := bits.Len(uint(len(p.Memory) - 1))
	for len(r.spare) <= class {
		r.spare = append(r.spare, nil)
	}
	r.spare[class] = append(r.spare[class], p)
}

// release opens the flags that streams may wait on. The copies behind them touch only this rank's own memory. It needs
// the communicator's mu.
func (r *relay) release() {
	if r.flags != nil {
		r.flags.served[0].released.Store(1)
		r.flags.served[1].released.Store(1)
	}
}

func (r *relay) dispose(d *device.Device) {
	r.pins.Free(d.Context)
	r.yard.dispose(d)
	if r.tail != 0 {
		_ = d.DestroyEvent(r.tail)
	}
}

// waiting needs the communicator's mu. The host path lists the ranks that a part waits for.
func (r *relay) waiting(out []call.Waiting) []call.Waiting {
	for _, id := range slices.Sorted(maps.Keys(r.transfers)) {
		t := r.transfers[id]
		out = append(out, call.Waiting{Record: t.record, ID: call.RelayedIDs | t.id, Timeout: t.Timeout, Relayed: true})
	}
	return out
}
