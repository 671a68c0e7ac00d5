package plan

import "slices"

// Narrow splits the steps that have more than so many sources or destinations, which must be a power of two. The results keep
// their bits, and the messages their order, so each rank may do it for itself. It may add cells that hold accumulators, though the
// schedule is not Wide.
func (s *Schedule) Narrow(most int) {
	steps, firstSpare := s.Steps, s.Cells
	s.Steps = nil
	for _, step := range steps {
		used := firstSpare
		spareCell := func() Operand {
			used++
			s.Cells = max(s.Cells, used)
			return Operand{Place: Scratch, Index: used - 1}
		}
		for len(step.From) > most { // Each run of sources is a subtree of the fixed order.
			var sums []Operand
			for run := range slices.Chunk(step.From, most) {
				cell := spareCell()
				s.add(Accumulate, step.Like, run, cell)
				sums = append(sums, cell.partial())
			}
			step.From = sums
		}
		if len(step.To) <= most {
			s.Steps = append(s.Steps, step)
			continue
		}
		result, action := spareCell(), Copy
		s.add(step.Action, step.Like, step.From, result)
		if step.Action == Accumulate {
			result, action = result.partial(), Accumulate
		}
		for run := range slices.Chunk(step.To, most) {
			s.add(action, step.Like, []Operand{result}, run...)
		}
	}
}
