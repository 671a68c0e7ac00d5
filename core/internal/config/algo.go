package config

import (
	"slices"
	"strings"

	"github.com/pkg/errors"
)

var (
	// algorithms holds goccl's own and NCCL's, and then the forms that any of them can take.
	algorithms = [...]string{
		"butterfly", "doubling", "direct", "binomial", "eighths", "halving", "ring", "tree",
		"pat", "collnetdirect", "collnetchain", "nvls", "nvlstree", "flat", "hierarchical",
	}
	collectives = [...]string{"broadcast", "reduce", "allgather", "reducescatter", "allreduce"}
)

// Algorithms is a set of the lower-case names that NCCL_ALGO takes.
type Algorithms uint32

const _ Algorithms = 1 << (len(algorithms) - 1) // each has a bit

func setOf(names ...string) (set Algorithms) {
	for _, name := range names {
		if bit := slices.Index(algorithms[:], name); bit >= 0 {
			set |= 1 << bit
		}
	}
	return set
}

// Has reports whether the set holds name.
func (set Algorithms) Has(name string) bool { return set&setOf(name) != 0 }

// Algo is NCCL_ALGO. The zero value allows everything. As in NCCL it governs broadcast, reduce, allgather,
// reducescatter and allreduce; other collectives are never restricted.
type Algo struct {
	banned [len(collectives)]Algorithms
}

// ParseAlgo reads a value of NCCL_ALGO.
func ParseAlgo(text string) (a Algo, err error) {
	err = a.parse(text)
	return a, err
}

// Banned is what the user ruled out for a collective, named in any case.
func (a Algo) Banned(collective string) Algorithms {
	if i := collectiveIndex(collective); i >= 0 {
		return a.banned[i]
	}
	return 0
}

func collectiveIndex(name string) int { return slices.Index(collectives[:], strings.ToLower(name)) }

func (a *Algo) parse(text string) error { return parseEntries(text, a.banned[:], bannedBy) }

// parseEntries reads entries of the form "[collective:][^]a,b", separated by ";". Later ones replace earlier ones.
func parseEntries[Set any](text string, byCollective []Set, bannedBy func(list string) (Set, error)) error {
	text = strings.NewReplacer("_", "", "-", "").Replace(strings.ToLower(text))
	for n, entry := range strings.Split(text, ";") {
		if strings.TrimSpace(entry) == "" {
			continue
		}
		targets := byCollective
		if name, list, named := strings.Cut(entry, ":"); named {
			name = strings.TrimSpace(name)
			i := slices.Index(collectives[:], name)
			if i < 0 {
				return errors.Errorf("%q is not one of %s", name, strings.Join(collectives[:], ", "))
			}
			targets, entry = targets[i:i+1], list
		} else if n > 0 {
			return errors.Errorf("%q needs a collective, as in allreduce:ring; only the first entry goes without", entry)
		}
		banned, err := bannedBy(entry)
		if err != nil {
			return err
		}
		for i := range targets {
			targets[i] = banned
		}
	}
	return nil
}

// bannedBy takes algorithms and forms apart: a list that names only a form rules out no algorithm, and the reverse.
func bannedBy(list string) (banned Algorithms, _ error) {
	names, negated := splitList(list)
	if len(names) == 0 {
		return 0, errors.New("an entry names no algorithm")
	}
	named, err := bitsOf(names, algorithms[:])
	if err != nil {
		return 0, err
	}
	forms := setOf("flat", "hierarchical")
	if named.Has("pat") { // NCCL's name for its log-step schedules
		named |= setOf("halving")
	}
	if negated {
		return named, nil
	}
	for _, class := range []Algorithms{forms, ^forms} {
		if named&class != 0 {
			banned |= class &^ named
		}
	}
	return banned, nil
}

func bitsOf(names, known []string) (set Algorithms, _ error) {
	for _, name := range names {
		bit := slices.Index(known, name)
		if bit < 0 {
			return 0, errors.Errorf("%q is not one of %s", name, strings.Join(known, ", "))
		}
		set |= 1 << bit
	}
	return set, nil
}
