package recovery

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestElectionsEndInOneRoundAfterAnObjectionCouldCrossAnyGraph(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 1))
		size := 1 + random.IntN(30)
		var edges [][2]int
		for p := 1; p < size; p++ {
			for range 1 + random.IntN(5)/4 {
				edges = append(edges, [2]int{p, p - 1 - random.IntN(min(p, 1+int(seed%4)))})
			}
		}
		names, states, heard := random.Perm(size), make([]election, size), make([]uint32, size)
		for p := range states {
			states[p].leader, heard[p] = uint64(names[p]), 1<<p
		}
		for round, ended := uint32(1), 0; ended == 0; round++ {
			before, heardBefore := slices.Clone(states), slices.Clone(heard)
			for _, e := range edges {
				for side, p := range e {
					states[p].learn(before[e[1-side]], round)
					heard[p] |= heardBefore[e[1-side]]
				}
			}
			for p := range states {
				states[p].decide(uint64(names[p]), round)
				if states[p].lastRound == round && heard[p] == 1<<size-1 {
					ended++
				}
			}
			if ended%size != 0 || round > uint32(3*size) {
				t.Fatalf("seed %d: %d of %d end in round %d", seed, ended, size, round)
			}
		}
	}
}
