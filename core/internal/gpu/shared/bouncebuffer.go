package shared

// This file gives calls their regions in a device's bounce buffers.
//
// Every device has the ordinary buffer. Eager calls share its first part. Graphs share the rest, and keep their regions while they live.
// A larger call on memory that cannot be mapped at all, such as torch's expandable segments, would be staged in rounds, and each round
// costs every process a turn on the GPU. goccl's memory must not grow with the calls, though, unless the user trades memory for speed
// with GOCCL_REGISTER_ALL. Only then do such calls get large buffers, each a power of two in size.

import (
	"cmp"
	"math/bits"
	"slices"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
)

// bounceBuffer is GPU memory that other processes keep mapped.
type bounceBuffer struct {
	addr    cuda.Ptr // zero until a call has used it
	bytes   int
	regions []region // in the order of their addresses
}

// region is a part of the bounce buffer, with the latest call that uses it.
type region struct {
	start, end int
	call       ref
}

// vacant reports whether nothing will touch the region again.
func (r region) vacant() bool {
	o := r.call.current()
	switch {
	case o == nil:
		return true
	case o.graph != nil:
		return o.orphan
	default: // A failed call's copies may still be queued.
		return o.ended() || o.comm.AbortFinished() && o.comm.Idle()
	}
}

// precedes reports whether all use of the region comes before a new call's first copy.
func (r region) precedes(next *op) bool {
	o := r.call.op
	if next.graph != nil { // A communicator's nodes in a graph form one chain.
		return o.graph == next.graph && o.joined
	}
	return o.precedes(next.stream)
}

// take finds the lowest free offset from first up to end, and gives it to a call. A stream's calls reuse one region, without
// waiting on the host.
func (b *bounceBuffer) take(o *op, bytes, first, end int) (offset int, ok bool) {
	b.regions = slices.DeleteFunc(b.regions, region.vacant)
	offset = first
	for _, r := range b.regions {
		if r.end > offset && r.start < offset+bytes && r.start < end && !r.precedes(o) {
			offset = r.end
		}
	}
	if offset+bytes > end {
		return 0, false
	}
	// The new call ends after those whose regions it reuses, so it can stand for them.
	taken := region{offset, offset + bytes, o.ref()}
	b.regions = slices.DeleteFunc(b.regions, func(r region) bool {
		overlaps := r.end > offset && r.start < offset+bytes
		if overlaps {
			taken.start, taken.end = min(taken.start, r.start), max(taken.end, r.end)
		}
		return overlaps
	})
	position, _ := slices.BinarySearchFunc(b.regions, taken.start, func(r region, start int) int { return cmp.Compare(r.start, start) })
	b.regions = slices.Insert(b.regions, position, taken)
	return offset, true
}

// forget drops the regions of a communicator that is being freed.
func (b *bounceBuffer) forget(c *Comm) {
	b.regions = slices.DeleteFunc(b.regions, func(r region) bool { return r.call.op.comm == c })
}

// takeBounceRegion fails if no buffer has room, or if it cannot be allocated or shared. The call can then still take another path.
func (c *Comm) takeBounceRegion(d *engine, o *op, bytes int) (region device.Block, ok bool) {
	buffer, first, end := &d.bounces[0], 0, d.limits.Bounce
	if o.graph != nil {
		first, end = end, buffer.bytes
	} else if bytes > end && c.RegisterAll {
		buffer = d.largeBounceFor(bytes, c.Size)
		if buffer == nil {
			return device.Block{}, false
		}
		end = buffer.bytes
	}
	if bytes == 0 || bytes > end-first {
		return device.Block{}, false
	}
	var err error
	if buffer.addr == 0 {
		if buffer.addr, err = d.Alloc(buffer.bytes); err != nil {
			return device.Block{}, false
		}
	}
	if region, err = c.DescribeOwn(buffer.addr); err != nil {
		return device.Block{}, false
	}
	offset, ok := buffer.take(o, bytes, first, end)
	region.Addr += cuda.Ptr(offset)
	return region, ok
}

// largeBounceFor returns nil if so many bytes would take too much of the GPU, when each of the ranks has such a buffer. A buffer is not
// freed when a larger one is made, since freeing waits for the whole GPU. Together they have less than twice the bytes of the largest.
func (d *engine) largeBounceFor(bytes, ranks int) *bounceBuffer {
	const partOfGPU = 64
	size := 1 << bits.Len(uint(bytes-1))
	if size*ranks > d.Properties().Memory/partOfGPU {
		return nil
	}
	for i := 1; i < len(d.bounces); i++ {
		if b := &d.bounces[i]; b.bytes == size || b.bytes > size && b.addr != 0 {
			return b
		}
	}
	d.bounces = append(d.bounces, bounceBuffer{bytes: size})
	return &d.bounces[len(d.bounces)-1]
}

func (d *engine) freeBounceBuffers() {
	for i, b := range d.bounces {
		if b.addr != 0 {
			_ = d.Free(b.addr) // It fails only if the context is lost.
		}
		d.bounces[i] = bounceBuffer{bytes: b.bytes}
	}
}
