package recovery

import "testing"

// Each of six ranks is on one side of a split, on the other, or dead. Either side may or may not have seen each death.
func TestAtMostOneSideOfASplitHasAQuorum(t *testing.T) {
	const (
		size = 6

		left, right, deadForBoth, deadForLeft, deadForRight, deadUnseen, fates = 0, 1, 2, 3, 4, 5, 6
	)
	for code := range 46656 { // fates to the power of size
		var a, b sides
		sameView := true
		for rank, rest := 0, code; rank < size; rank, rest = rank+1, rest/fates {
			fate := rest % fates
			sameView = sameView && fate <= deadForBoth
			if fate == left {
				a.reachable = append(a.reachable, rank)
			} else if fate != deadForBoth && fate != deadForLeft {
				a.silent = append(a.silent, rank)
			}
			if fate == right {
				b.reachable = append(b.reachable, rank)
			} else if fate != deadForBoth && fate != deadForRight {
				b.silent = append(b.silent, rank)
			}
		}
		if len(a.reachable) == 0 || len(b.reachable) == 0 {
			continue
		}
		if a.hasQuorum() && b.hasQuorum() || sameView && !a.hasQuorum() && !b.hasQuorum() {
			t.Fatalf("%+v goes on: %v; %+v goes on: %v", a, a.hasQuorum(), b, b.hasQuorum())
		}
	}
}
