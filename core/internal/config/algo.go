package config

import (
	"slices"
	"strings"

	"github.com/pkg/errors"
)

var (
	algorithms  = [...]string{"tree", "ring", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat", "direct"}
	collectives = [...]string{"broadcast", "reduce", "allgather", "reducescatter", "allreduce"}
)

// Algo is NCCL_ALGO. The zero value allows everything. As in NCCL it governs broadcast, reduce, allgather,
// reducescatter and allreduce; other collectives are never restricted. Names are lower-case.
type Algo struct {
	banned [len(collectives)]uint8 // a bit for each algorithm
}

// Allows reports whether the collective may use the algorithm.
func (a Algo) Allows(collective, algorithm string) bool {
	if !a.Restricts(collective) {
		return true
	}
	bit := slices.Index(algorithms[:], algorithm)
	return bit >= 0 && a.banned[slices.Index(collectives[:], collective)]&(1<<bit) == 0
}

// Restricts reports whether the user ruled out any algorithm for the collective.
func (a Algo) Restricts(collective string) bool {
	i := slices.Index(collectives[:], collective)
	return i >= 0 && a.banned[i] != 0
}

// parse reads entries of the form "[collective:][^]a,b", separated by ";". Later ones replace earlier ones.
func (a *Algo) parse(text string) error {
	text = strings.NewReplacer("_", "", "-", "").Replace(strings.ToLower(text))
	for n, entry := range strings.Split(text, ";") {
		if strings.TrimSpace(entry) == "" {
			continue
		}
		targets := a.banned[:]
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

func bannedBy(list string) (uint8, error) {
	names, negated := splitList(list)
	if len(names) == 0 {
		return 0, errors.New("an entry names no algorithm")
	}
	var named uint8
	for _, name := range names {
		bit := slices.Index(algorithms[:], name)
		if bit < 0 {
			return 0, errors.Errorf("%q is not one of %s", name, strings.Join(algorithms[:], ", "))
		}
		named |= 1 << bit
	}
	if negated {
		return named, nil
	}
	return ^named, nil
}
