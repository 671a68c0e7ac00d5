package relay

import (
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
)

// cutting says how a relayed call is cut into parts: each has the same stretch of every block.
type cutting struct {
	call.Call
	ranks  int
	length int // elements of a block in one part
	parts  int // that this rank's own blocks need
}

func (c *Comm) cut(whole *call.Call) cutting {
	k := cutting{Call: whole.Clone(), ranks: c.Size}
	bytes := c.area()
	if call.PointToPoint(k.Kind) {
		bytes = messagePart
	} else if call.SplitsInput(k.Kind) || call.SplitsOutput(k.Kind) {
		bytes /= k.ranks
	}
	k.length = bytes / k.Type.Size()
	k.parts = max((max(k.In.Longest(), k.Out.Longest())+k.length-1)/k.length, 1)
	return k
}

// mayDiffer reports whether other ranks' blocks may need more parts than this one's.
func (k *cutting) mayDiffer() bool {
	return k.Count == call.Uneven || k.Kind == call.AllToAll || k.Kind == call.Gather || k.Kind == call.Scatter
}

// transit is a copy between the GPU and pinned memory.
type transit struct {
	device, host cuda.Ptr
	bytes        int
}

// part is a call on pinned memory, and the copies before and after it.
type part struct {
	Leg
	fill, drain   []transit
	before, after []move // by rail: before the fill, and after the drain
}

// part lays out part i in a buffer: a scale, the input, and then the output.
func (k *cutting) part(i int, buffer device.Pinned) *part {
	p := &part{Leg: Leg{Call: call.Call{Signature: k.Signature, Timeout: k.Timeout, Scale: k.Scale}}}
	used, size := scaleRoom, k.Type.Size()
	side := func(whole *call.Side, split bool) (s call.Side, copies []transit) {
		blocks := 1
		if split {
			blocks = k.ranks
		}
		for b := range blocks {
			block := whole.Block(b, size)
			count := min(max(block.Count-i*k.length, 0), k.length)
			here := call.Block{Count: count}
			if count > 0 {
				here.Addr = unsafe.Pointer(&buffer.Memory[used])
				next := transit{device.Address(block.Addr) + cuda.Ptr(i*k.length*size), buffer.Addr + cuda.Ptr(used), count * size}
				if last := len(copies) - 1; last >= 0 && copies[last].device+cuda.Ptr(copies[last].bytes) == next.device {
					copies[last].bytes += next.bytes
				} else {
					copies = append(copies, next)
				}
			}
			used, p.Length = used+count*size, max(p.Length, count)
			if whole.List != nil {
				s.List = append(s.List, here)
			} else if b == 0 {
				s.First = here
			}
		}
		return s, copies
	}
	p.In, p.fill = side(&k.In, call.SplitsInput(k.Kind))
	p.Out, p.drain = side(&k.Out, call.SplitsOutput(k.Kind))
	if k.ScaleAddr != nil && i == 0 {
		p.fill = append(p.fill, transit{device.Address(k.ScaleAddr), buffer.Addr, size})
	}
	if k.mayDiffer() && k.Count != call.Uneven { // its peers may see only the lengths of blocks
		p.Count = int64(p.Length)
	}
	return p
}

func (c *Comm) fill(d *device.Device, s cuda.Stream, p *part) error {
	err := c.launchMoves(d, s, &p.Signature, p.before)
	for _, transit := range p.fill {
		if err == nil && transit.bytes > 0 {
			err = d.Copy(s, transit.host, transit.device, transit.bytes)
		}
	}
	return err
}

func (c *Comm) drain(d *device.Device, s cuda.Stream, p *part) error {
	for _, transit := range p.drain {
		if transit.bytes == 0 {
			continue
		} else if err := d.Copy(s, transit.device, transit.host, transit.bytes); err != nil {
			return err
		}
	}
	return c.launchMoves(d, s, &p.Signature, p.after)
}
