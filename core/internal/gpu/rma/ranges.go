package rma

import (
	"slices"

	"goccl/core/internal/cuda"
	"goccl/internal/align"
)

// A stride is a multiple of 4 GiB, as NCCL's layout needs.
const strideUnit, leastStride = 4 << 30, 32 << 30

// addressRange is reserved addresses, with a lane for each member of the team. A window has the same place in every lane. Only this
// rank sees it, so ranks need not agree on places.
type addressRange struct {
	base   cuda.Ptr
	stride uint64
	taken  []interval // in order
}

type interval struct{ start, end uint64 }

func (s *addressRange) take(bytes uint64) (start uint64, ok bool) {
	i := 0
	for ; i < len(s.taken) && s.taken[i].start-start < bytes; i++ {
		start = s.taken[i].end
	}
	ok = start+bytes <= s.stride
	if ok {
		s.taken = slices.Insert(s.taken, i, interval{start, start + bytes})
	}
	return start, ok
}

// place finds room in the first lane, in another range if all are full. It is called in a session.
func (c *Comm) place(g cuda.Context, bytes uint64, u *undo) (at cuda.Ptr, stride uint64, err error) {
	for i := 0; ; i++ {
		if i == len(c.ranges) {
			s := &addressRange{stride: max(align.Up(bytes, strideUnit), leastStride)}
			all := s.stride * uint64(c.Team.Size)
			if s.base, err = g.Reserve(all); err != nil {
				return 0, 0, err
			}
			c.keep(func(g cuda.Context) { _ = g.Unreserve(s.base, all) })
			c.ranges = append(c.ranges, s)
		}
		s := c.ranges[i]
		if start, ok := s.take(bytes); ok {
			u.add(func(cuda.Context) {
				s.taken = slices.DeleteFunc(s.taken, func(in interval) bool { return in.start == start })
			})
			return s.base + cuda.Ptr(start), s.stride, nil
		}
	}
}
