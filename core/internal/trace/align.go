package trace

import (
	"cmp"
	"slices"
)

// conversion takes a time on one process's clock to the common clock, to within maxError.
type conversion struct {
	convert  func(int64) int64
	maxError int64
}

// align gives each process the conversion from its clock to a common one, which starts at zero. It returns how far apart
// that may leave two clocks, or -1 if some had to be aligned by the time of day.
func align(all []*Process) (maxError int64) {
	compared := map[string]map[string][]Comparison{} // by the two clocks, either way round
	add := func(from string, c Comparison) {
		if compared[from] == nil {
			compared[from] = map[string][]Comparison{}
		}
		compared[from][c.With] = append(compared[from][c.With], c)
	}
	for _, p := range all {
		for _, c := range p.comparisons {
			add(p.header.Clock, c)
			add(c.With, Comparison{p.header.Clock, c.At + c.Offset, -c.Offset, c.Error})
		}
	}
	known, guessed, first := map[string]conversion{}, false, int64(1<<63-1)
	for _, p := range all {
		if clock := p.header.Clock; known[clock].convert == nil {
			guessed = guessed || len(known) > 0
			known[clock] = conversion{convert: func(t int64) int64 { return t + p.header.Epoch }}
			for queue := []string{clock}; len(queue) > 0; queue = queue[1:] {
				for other := range compared[queue[0]] {
					if known[other].convert == nil {
						known[other] = chainConversion(compared[other][queue[0]], known[queue[0]])
						queue = append(queue, other)
					}
				}
			}
		}
		c := known[p.header.Clock]
		maxError = max(maxError, c.maxError)
		if len(p.runs) > 0 {
			first = min(first, c.convert(p.firstStart))
		}
	}
	for _, p := range all {
		convert := known[p.header.Clock].convert
		p.toCommon = func(t int64) int64 { return convert(t) - first }
	}
	if guessed {
		return -1
	}
	return maxError
}

// chainConversion returns the conversion of a clock that was compared with another, whose conversion is next. It interpolates
// between the comparisons to follow the drift. Of those made close together, it keeps the most exact.
func chainConversion(all []Comparison, next conversion) conversion {
	const apart = 5e9
	slices.SortFunc(all, func(a, b Comparison) int { return cmp.Compare(a.At, b.At) })
	var kept []Comparison
	for _, c := range all {
		if last := len(kept) - 1; last < 0 || c.At-kept[last].At > apart {
			kept = append(kept, c)
		} else if c.Error < kept[last].Error {
			kept[last] = c
		}
	}
	worst := slices.MaxFunc(kept, func(a, b Comparison) int { return cmp.Compare(a.Error, b.Error) })
	return conversion{maxError: next.maxError + worst.Error, convert: func(t int64) int64 {
		i, _ := slices.BinarySearchFunc(kept, t, func(c Comparison, t int64) int { return cmp.Compare(c.At, t) })
		before, after := kept[max(i-1, 0)], kept[min(i, len(kept)-1)]
		drift := float64(after.Offset-before.Offset) * float64(t-before.At) / float64(max(after.At-before.At, 1))
		return next.convert(t + before.Offset + int64(drift))
	}}
}
