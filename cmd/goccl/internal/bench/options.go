package bench

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/netns"
)

const (
	maxRanks  = 256
	maxRounds = 1000
	maxTurn   = time.Minute
)

// Options are the command's flags, as typed.
type Options struct {
	API, Device            string
	Ranks                  []int
	Ops, Types, Sizes      []string
	OutOfPlace, Work       bool
	SharedMemory           bool
	Peers, MPIs, Libraries []string
	Variants               []string
	Hosts                  int
	Link, Loss             string
	Cables                 []string
	Sites                  int
	SiteLink               string
	Delay                  time.Duration
	Reducers               int
	Data                   string
	Bits                   int
	Python                 string
	Rounds                 int
	Turn                   time.Duration // what one implementation's timed calls should take, in one round
	JSON                   bool
	Plot                   string
	Directory              string // the executable's
}

// A sweep is the Options once they have been checked, with all the problems that they ask for.
type sweep struct {
	Options
	cuda            bool
	data            *dataset      // nil for whole numbers
	network         *netns.Config // nil on loopback
	relayCeiling    float64       // in bytes a second; 0 without a relay
	implementations []implementation
	problems        [][]problem // a list for each number of ranks
}

func newSweep(ctx context.Context, o Options) (*sweep, error) {
	o.API, o.Device = strings.ToLower(o.API), strings.ToLower(o.Device)
	s := &sweep{Options: o, cuda: o.Device == "cuda"}
	switch {
	case o.API != "c" && o.API != "torch":
		return nil, errors.Errorf("--api %q: want c or torch", o.API)
	case o.Device != "cpu" && !s.cuda:
		return nil, errors.Errorf("--device %q: want cpu or cuda", o.Device)
	case o.SharedMemory && s.cuda:
		return nil, errors.New("--shared-memory needs --device cpu")
	case o.Bits != 0 && o.Bits != 8 && o.Bits != 4:
		return nil, errors.Errorf("--bits %d: want 8 or 4", o.Bits)
	case o.Rounds < 1 || o.Rounds > maxRounds:
		return nil, errors.Errorf("--rounds %d: want 1 to %d", o.Rounds, maxRounds)
	case o.Turn <= 0 || o.Turn > maxTurn:
		return nil, errors.Errorf("--time %v: want more than 0, and at most %v", o.Turn, maxTurn)
	case len(o.Ranks) == 0 || len(o.Ops) == 0 || len(o.Types) == 0 || len(o.Sizes) == 0:
		return nil, errors.New("--ranks, --op, --type and --size each need a value")
	}
	var err error
	if s.data, err = openDataset(o.Data); err != nil {
		return nil, err
	}
	if err := cmp.Or(s.listProblems(), s.checkHosts(), s.checkReducers(), s.checkNetwork(), s.checkPlot()); err != nil {
		return nil, err
	}
	if s.implementations, err = chooseImplementations(ctx, o, s.cuda); err != nil {
		return nil, err
	}
	for _, p := range slices.Concat(s.problems...) {
		if err := s.checkFeasible(p); err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (s *sweep) listProblems() error {
	ops, err := choose("--op", s.Ops, operations)
	if err != nil {
		return err
	}
	types, err := choose("--type", s.Types, elements)
	if err != nil {
		return err
	}
	sizes, err := parseSizes(s.Sizes)
	if err != nil {
		return err
	}
	for _, ranks := range distinct(s.Ranks, func(n int) int { return n }) {
		if ranks < 1 || ranks > maxRanks {
			return errors.Errorf("--ranks %d: want 1 to %d", ranks, maxRanks)
		}
		var list []problem
		for _, op := range ops {
			for _, e := range types {
				var series []problem
				for _, size := range sizes {
					p := newProblem(op, e, ranks, size, !s.OutOfPlace)
					p.data, p.bits = s.data, s.Bits
					series = append(series, p)
				}
				list = append(list, distinct(series, problem.size)...)
			}
		}
		s.problems = append(s.problems, list)
	}
	return nil
}

// checkFeasible refuses, before anything starts, a problem that would fail or exhaust the machine.
func (s *sweep) checkFeasible(p problem) error {
	if p.bits != 0 && (s.API != "torch" || p.data == nil || p.data.isRandom() || !p.op.reduces() || p.op.rootReceives) {
		return errors.New("--bits needs --api torch, gradients as --data, and all_reduce or reduce_scatter")
	}
	if p.data != nil {
		if err := p.data.check(p); err != nil {
			return err
		}
	}
	arenas, torch := 0, false
	for _, c := range s.implementations {
		if c.abi != torchABI || !torch {
			arenas += p.ranks
		}
		torch = torch || c.abi == torchABI
	}
	if torch && p.op.hasInPlace && !p.op.split() && !p.inPlace {
		return errors.Errorf("--out-of-place: torch has %s only in place", p.op.name)
	}
	if needed, free := int64(arenas)*p.arenaBytes(), availableMemory(); !s.cuda && free > 0 && needed > free {
		return errors.Errorf("--size %s: the buffers of %d processes need %d MiB, and %d MiB are available",
			formatSize(p.size()), arenas, needed>>20, free>>20)
	}
	return nil
}

// choose looks up the words of a flag. "all" is the whole table.
func choose[T interface{ names() []string }](flag string, words []string, table []T) ([]T, error) {
	var chosen []T
	for _, word := range words {
		before := len(chosen)
		var known []string
		for _, item := range table {
			known = append(known, item.names()[0])
			matches := func(name string) bool { return canonical(name) == canonical(word) }
			if matches("all") || slices.ContainsFunc(item.names(), matches) {
				chosen = append(chosen, item)
			}
		}
		if len(chosen) == before {
			return nil, errors.Errorf("%s %q: want %s or all", flag, word, strings.Join(known, ", "))
		}
	}
	return distinct(chosen, func(item T) string { return item.names()[0] }), nil
}

// distinct keeps the first item with each key.
func distinct[T any, K comparable](items []T, key func(T) K) []T {
	var kept []T
	seen := map[K]bool{}
	for _, item := range items {
		if !seen[key(item)] {
			seen[key(item)] = true
			kept = append(kept, item)
		}
	}
	return kept
}
