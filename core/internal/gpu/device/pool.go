package device

import (
	"cmp"

	"goccl/core/internal/cuda"
	"goccl/internal/align"
)

// Pool hands out zeroed GPU memory, and frees it all at once. Its methods need a Session. The zero value is empty.
type Pool struct {
	chunks []*chunk
	shared *chunk // from which small regions are cut
}

// chunk is one allocation.
type chunk struct {
	addr        cuda.Ptr
	bytes, used int
	writing     cuda.Event // follows the writes to it; zero once it has been seen reached
	handle      *cuda.Handle
}

// Region is a part of a Pool.
type Region struct {
	Addr  cuda.Ptr
	chunk *chunk
}

// Take returns a region that must not be used until it is Ready.
func (p *Pool) Take(d *Device, bytes int) (Region, error) {
	const grain = 256
	bytes = align.Up(bytes, grain)
	c := p.shared
	if c == nil || c.used+bytes > c.bytes {
		var err error
		if c, err = p.grow(d, align.Up(bytes, cuda.Granule)); err != nil {
			return Region{}, err
		}
		if bytes < cuda.Granule/2 {
			p.shared = c
		}
	}
	c.used += bytes
	return Region{c.addr + cuda.Ptr(c.used-bytes), c}, nil
}

func (p *Pool) grow(d *Device, bytes int) (*chunk, error) {
	stream, err := d.ShortStream()
	if err != nil {
		return nil, err
	}
	c := &chunk{bytes: bytes}
	if c.addr, err = d.Alloc(bytes); err != nil {
		return nil, err
	}
	p.chunks = append(p.chunks, c)
	if c.writing, err = d.NewEvent(); err != nil {
		return nil, err
	}
	if err := d.Zero(stream, c.addr, bytes); err != nil {
		return nil, err
	}
	return c, d.Record(stream, c.writing, false)
}

// Fill copies pinned memory to the region, which is then not Ready until that is done.
func (r Region) Fill(d *Device, from Pinned, bytes int) error {
	stream, err := d.ShortStream()
	if err == nil && r.chunk.writing == 0 {
		r.chunk.writing, err = d.NewEvent()
	}
	if err != nil {
		return err
	}
	return cmp.Or(d.Copy(stream, r.Addr, from.Addr, bytes), d.Record(stream, r.chunk.writing, false))
}

// Ready reports, without waiting, whether the region may be used. The zero Region may.
func (r Region) Ready(d *Device) (bool, error) {
	c := r.chunk
	if c == nil || c.writing == 0 {
		return true, nil
	}
	reached, err := d.Reached(c.writing)
	if reached {
		err, c.writing = d.DestroyEvent(c.writing), 0
	}
	return reached, err
}

// Export describes the allocation that holds the region, for Map. A rank of this process needs no handle.
func (r Region) Export(d *Device, local bool) (PeerMemory, error) {
	c := r.chunk
	memory := PeerMemory{Local: local, Base: c.addr, GPU: d.UUID}
	if local {
		return memory, nil
	}
	if c.handle == nil {
		handle, err := d.Export(c.addr)
		if err != nil {
			return memory, err
		}
		c.handle = &handle
	}
	memory.Handle = *c.handle
	return memory, nil
}

// Allocated is the pool's size in bytes. It needs only the device's lock.
func (p *Pool) Allocated() (bytes int) {
	for _, c := range p.chunks {
		bytes += c.bytes
	}
	return bytes
}

// Free may wait for the whole GPU. It ignores errors: they mean that the context is lost, and with it what was to be freed.
func (p *Pool) Free(gpu cuda.Context) {
	for _, c := range p.chunks {
		if c.writing != 0 {
			_ = gpu.DestroyEvent(c.writing)
		}
		_ = gpu.Free(c.addr)
	}
	*p = Pool{}
}
