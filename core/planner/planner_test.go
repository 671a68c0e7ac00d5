package planner

import (
	"testing"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
)

func BenchmarkLargestCluster(b *testing.B) {
	q := Question{Collective: call.AllReduce, Type: reduce.Float32, Bytes: 1 << 30, Ranks: MaxRanks, RanksPerHost: 1024, Link: 1e9}
	for b.Loop() {
		if _, _, err := Weigh(q); err != nil {
			b.Fatal(err)
		}
	}
}
