package sharedmem

import "slices"

// ranges knows which parts of the heap's file are free. It reuses the lowest that fits, because peers map the file up to the highest in use.
type ranges struct {
	size int    // of the file
	free []span // in order; no two touch
}

type span struct{ start, end int }

// take returns the start of a free range. If there is none, it has grow lengthen the file.
func (r *ranges) take(size int, grow func(size int) error) (int, error) {
	for i, s := range r.free {
		if s.end-s.start < size {
			continue
		}
		r.free[i].start += size
		if s.end-s.start == size {
			r.free = slices.Delete(r.free, i, i+1)
		}
		return s.start, nil
	}
	start, kept := r.size, len(r.free)
	if kept > 0 && r.free[kept-1].end == r.size {
		kept--
		start = r.free[kept].start
	}
	if err := grow(start + size); err != nil {
		return 0, err
	}
	r.size, r.free = start+size, r.free[:kept]
	return start, nil
}

func (r *ranges) give(start, size int) {
	joined := span{start, start + size}
	from, _ := slices.BinarySearchFunc(r.free, start, func(s span, start int) int { return s.start - start })
	to := from
	if to < len(r.free) && r.free[to].start == joined.end {
		joined.end = r.free[to].end
		to++
	}
	if from > 0 && r.free[from-1].end == start {
		from--
		joined.start = r.free[from].start
	}
	r.free = slices.Replace(r.free, from, to, joined)
}
