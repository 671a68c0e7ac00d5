package plan

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"goccl/core/internal/call"
)

func schedules(shape Shape, ranks int) []*Schedule {
	all := make([]*Schedule, ranks)
	for rank := range all {
		all[rank] = shape.Schedule(rank, ranks)
	}
	return all
}

// choosable finds the algorithms through Choose, so that one cannot be put to use without being checked.
func choosable() (found []*Algorithm) {
	for kind := call.AllReduce; kind <= call.Barrier; kind++ {
		for _, ranks := range []int{1, 2, 3, 9, 1000} {
			for shift := range 40 {
				for _, ring := range []bool{false, true} {
					if a := Choose(kind, ranks, 1<<shift-1, ring); !slices.Contains(found, a) {
						found = append(found, a)
					}
				}
			}
		}
	}
	return found
}

func TestEverySchedule(t *testing.T) {
	for _, a := range choosable() {
		t.Run(fmt.Sprint(a.Kind, "/", a.Name), func(t *testing.T) {
			for ranks := 1; ranks <= 33; ranks++ {
				shapes := []Shape{{Algorithm: a}}
				if call.Reduces(a.Kind) {
					shapes = append(shapes, Shape{Algorithm: a, Prescaled: true})
				}
				if call.Rooted(a.Kind) {
					shapes = append(shapes, Shape{Algorithm: a, Root: int32(ranks / 2)}, Shape{Algorithm: a, Root: int32(ranks - 1)})
				}
				for _, shape := range shapes {
					ordered, err := Check(shape, schedules(shape, ranks))
					if want := a.Ordered || ranks <= 2; err != nil || ordered != want {
						t.Fatalf("%d ranks, %+v: ordered %t, want %t; error %v", ranks, shape, ordered, want, err)
					}
				}
			}
		})
	}
}

func TestButterflyOfThreeRounds(t *testing.T) {
	shape := Shape{Algorithm: allReduceButterfly}
	for _, ranks := range []int{64, 65, 73, 130} {
		if ordered, err := Check(shape, schedules(shape, ranks)); !ordered || err != nil {
			t.Errorf("%d ranks: ordered %t, error %v", ranks, ordered, err)
		}
	}
}

func TestDefaultsKeepTheOrder(t *testing.T) {
	for kind := call.AllReduce; kind <= call.Barrier; kind++ {
		for shift := range 40 {
			if a := Choose(kind, 5, 1<<shift, false); !a.Ordered {
				t.Errorf("%v of 2^%d bytes runs %s", kind, shift, a.Name)
			}
		}
	}
}

func TestTheOrderOfFiveRanks(t *testing.T) {
	shape := Shape{Algorithm: allReducePieces}
	if got := newWorld(shape, schedules(shape, 5), false).expected(part{}).formula; got != "(((0+1)+(2+3))+4)" {
		t.Error(got)
	}
}

func TestTranscript(t *testing.T) {
	want := `copy in2 -> rank2
copy in0 -> rank0
finish rank0 in1 rank2 -> rank0 out1 rank2
copy rank0 -> out0
copy rank2 -> out2
`
	if got := (Shape{Algorithm: allReducePieces}).Schedule(1, 3).String(); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestCheckerRejects(t *testing.T) {
	pieces, butterfly := Shape{Algorithm: allReducePieces}, Shape{Algorithm: allReduceButterfly}
	everyRank := func(change func(*Schedule)) func([]*Schedule) {
		return func(all []*Schedule) {
			for _, s := range all {
				change(s)
			}
		}
	}
	for name, c := range map[string]struct {
		shape  Shape
		ranks  int
		damage func([]*Schedule)
		want   string
	}{
		"an input counted twice": {butterfly, 3, func(all []*Schedule) {
			all[1].Steps[1].From = append(all[1].Steps[1].From, in(0))
		}, "wrong result: rank 1"},
		"an input left out": {butterfly, 3, func(all []*Schedule) {
			all[2].Steps[1].From = all[2].Steps[1].From[:2]
		}, "wrong result: rank 2"},
		"a piece in the wrong place": {pieces, 3, func(all []*Schedule) {
			all[0].Steps[3].To[0] = out(1)
		}, "cannot write"},
		"ranks that add in different orders": {butterfly, 3, func(all []*Schedule) {
			slices.Reverse(all[2].Steps[1].From)
		}, "unequal bits"},
		"everyone receives first": {butterfly, 2, everyRank(func(s *Schedule) { slices.Reverse(s.Steps) }), "deadlock"},
		"everyone sends more than a link holds": {butterfly, 2, everyRank(func(s *Schedule) {
			s.Steps = append(slices.Repeat(s.Steps[:1], Depth+1), slices.Repeat(s.Steps[1:], Depth+1)...)
		}), "deadlock"},
		"a message that nobody takes": {butterfly, 2, func(all []*Schedule) {
			all[0].Steps = append(all[0].Steps, all[0].Steps[0])
		}, "never receives"},
		"an input read after its output is written": {butterfly, 2, func(all []*Schedule) {
			slices.Reverse(all[0].Steps)
		}, "rounded already"},
		"accumulators read as elements": {butterfly, 9, func(all []*Schedule) {
			all[0].Steps[2].From[1].Partial = false
		}, "wrong type"},
		"a peer's input scaled here": {Shape{Algorithm: allReducePieces, Prescaled: true}, 2, func(all []*Schedule) {
			copy(all, schedules(pieces, 2))
		}, "another rank's factor"},
	} {
		all := schedules(c.shape, c.ranks)
		c.damage(all)
		if _, err := Check(c.shape, all); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}
