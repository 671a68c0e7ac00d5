package mesh

import (
	"slices"
	"testing"
)

func TestTrialsReachEveryRankOnAndAcrossRails(t *testing.T) {
	hosts := []int32{0, 0, 0, 1, 1, 1, 2, 2, 2}
	want := [][]int{{3, 4}, {4, 5}, {5, 3}, {6, 7}, {7, 8}, {8, 6}, {0, 1}, {1, 2}, {2, 0}}
	for own := range hosts {
		peers := slices.DeleteFunc([]int{0, 1, 2, 3, 4, 5, 6, 7, 8}, func(rank int) bool { return hosts[rank] == hosts[own] })
		if got := trialPartners(own, peers, hosts); !slices.Equal(got, want[own]) {
			t.Errorf("rank %d tries %v, want %v", own, got, want[own])
		}
	}
	if got := trialPartners(1, []int{0}, []int32{0, 1}); !slices.Equal(got, []int{0}) {
		t.Errorf("one of two ranks tries %v", got)
	}
}
