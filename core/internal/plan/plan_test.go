package plan

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"goccl/core/internal/call"
)

func planner(hosts []int32, rules Rules) *Planner {
	return NewPlanner(Cluster{Hosts: hosts, Network: TCP(1e9 / 8), Memory: MemorySpeed}, rules)
}

func placed(ranks int, hostOf func(rank int) int) []int32 {
	hosts, numbers := make([]int32, ranks), map[int]int32{}
	for rank := range hosts {
		host := hostOf(rank)
		if _, ok := numbers[host]; !ok {
			numbers[host] = int32(len(numbers))
		}
		hosts[rank] = numbers[host]
	}
	return hosts
}

func inBlocks(ranks, size int) []int32 {
	return placed(ranks, func(rank int) int { return rank / size })
}

func placements(ranks int) map[string][]int32 {
	rng := rand.New(rand.NewPCG(uint64(ranks), 1))
	host := 0
	return map[string][]int32{
		"one host": inBlocks(ranks, ranks), "four a host": inBlocks(ranks, 4), "three a host": inBlocks(ranks, 3),
		"interleaved": placed(ranks, func(rank int) int { return rank % 3 }),
		"unequal":     placed(ranks, func(int) int { host += rng.IntN(4) / 3; return host }),
		"scattered":   placed(ranks, func(int) int { return rng.IntN(1 + ranks/2) }),
	}
}

func (p *Planner) schedules(shape Shape) []*Schedule {
	all, d := make([]*Schedule, len(p.Hosts)), p.builder(shape)
	for rank := range all {
		all[rank] = d.schedule(rank, nil)
	}
	if shape.Algorithm.usesReducers() {
		all = append(all, d.schedule(len(all), nil))
	}
	return all
}

func schedules(shape Shape, ranks int) []*Schedule {
	return NewPlanner(OneHost(ranks), Rules{}).schedules(shape)
}

func named(kind call.Kind, name string) Shape {
	i := slices.IndexFunc(algorithms, func(a *Algorithm) bool { return a.Kind == kind && a.Name == name })
	return Shape{Algorithm: algorithms[i]}
}

// variants lists what a planner can make of an algorithm. On several hosts it leaves out the flat forms that keep the
// order, which do not look at the hosts on the way up.
func variants(a *Algorithm, hosts []int32, thorough bool) (shapes []Shape) {
	ranks := int32(len(hosts))
	for _, rules := range []Rules{{}, {AnyOrder: true}} {
		for _, shape := range planner(hosts, rules).WithReducers(Reducers{Count: 1}).shapes(a.Kind) {
			if shape.Algorithm != a || slices.Contains(shapes, shape) || slices.Max(hosts) > 0 && !a.hasHierarchicalForm() && !a.usesReducers() {
				continue
			}
			shapes = append(shapes, shape)
			other := shape
			if call.Rooted(a.Kind) {
				other.Root = ranks / 2
			}
			other.Prescaled, other.Rounded = call.Reduces(a.Kind) && !shape.Loose, shape.Loose
			if thorough && other != shape {
				shapes = append(shapes, other)
			}
			if thorough && call.Rooted(a.Kind) {
				other.Root, other.Prescaled, other.Rounded = ranks-1, call.Reduces(a.Kind), false
				shapes = append(shapes, other)
			}
		}
	}
	return shapes
}

func prove(t *testing.T, a *Algorithm, where string, hosts []int32, thorough bool) {
	t.Helper()
	for _, shape := range variants(a, hosts, thorough) {
		ordered, err := Check(shape, planner(hosts, Rules{}).schedules(shape))
		if err != nil || !ordered && !shape.Loose {
			t.Fatalf("%d ranks, %s, %#v: ordered %t; error %v", len(hosts), where, shape, ordered, err)
		}
	}
}

func TestEverySchedule(t *testing.T) {
	for _, a := range algorithms {
		t.Run(fmt.Sprint(a.Kind, "/", a.Name), func(t *testing.T) {
			t.Parallel()
			for ranks := 1; ranks <= 33; ranks++ {
				for where, hosts := range placements(ranks) {
					if where == "one host" || ranks <= 10 || ranks == 17 || ranks == 33 && where == "unequal" {
						prove(t, a, where, hosts, ranks <= 17)
					}
				}
			}
		})
	}
}

// Beyond 64 ranks, pieces travel in batches, and trees have three rounds and relays.
func TestLargerSchedules(t *testing.T) {
	for _, a := range algorithms {
		if slices.Contains([]string{"butterfly", "binomial", "eighths", "halving"}, a.Name) {
			t.Run(fmt.Sprint(a.Kind, "/", a.Name), func(t *testing.T) {
				t.Parallel()
				prove(t, a, "one host", inBlocks(65, 65), false)
				prove(t, a, "two a host", inBlocks(67, 2), false)
			})
		}
	}
}

func TestTheCheckerSeesAnotherOrder(t *testing.T) {
	for _, name := range []string{"ring", "tree"} {
		shape := named(call.AllReduce, name)
		if ordered, err := Check(shape, schedules(shape, 6)); ordered || err != nil {
			t.Errorf("%s: ordered %t, error %v", name, ordered, err)
		}
	}
}

func TestTheOrderOfFiveRanks(t *testing.T) {
	shape := named(call.AllReduce, "direct")
	if got := newSimulation(shape, schedules(shape, 5), false).expected(part{}).formula; got != "(((0+1)+(2+3))+4)" {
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
	if got := schedules(named(call.AllReduce, "direct"), 3)[1].String(); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestTranscriptOfAHierarchy(t *testing.T) {
	want := `copy in1 -> rank1
copy in3 -> rank1
accumulate in0 rank1 -> scratch0
accumulate in2 rank1 -> rank2
finish scratch0' rank2' -> rank2 out0
copy out0 -> rank1
copy rank2 -> rank1 out2
copy rank1 -> out1
copy rank1 -> out3
`
	shape := named(call.AllReduce, "halving")
	shape.Hierarchical = true
	if got := planner(inBlocks(4, 2), Rules{}).Schedule(shape, 0).String(); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestCheckerRejects(t *testing.T) {
	pieces, butterfly := named(call.AllReduce, "direct"), named(call.AllReduce, "butterfly")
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
			s.Steps = append(slices.Repeat(s.Steps[:1], s.Depth+1), slices.Repeat(s.Steps[1:], s.Depth+1)...)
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
		"a peer's input scaled here": {Shape{Algorithm: pieces.Algorithm, Prescaled: true}, 2, func(all []*Schedule) {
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
