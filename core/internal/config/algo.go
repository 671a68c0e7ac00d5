package config

import (
	"slices"
	"strings"

	"github.com/pkg/errors"

	"goccl/core/internal/plan"
)

// collectives holds the names by which NCCL_ALGO and NCCL_PROTO select a collective.
var collectives = func() (names [len(plan.Selectable)]string) {
	for i, kind := range plan.Selectable {
		names[i] = strings.ToLower(kind.String())
	}
	return names
}()

func collectiveIndex(name string) int { return slices.Index(collectives[:], strings.ToLower(name)) }

// ParseAlgo reads a value of NCCL_ALGO. Package plan says which names there are.
func ParseAlgo(text string) (banned plan.Banned, err error) {
	var sets [len(collectives)]plan.NameSet
	err = parseEntries(text, sets[:], bannedAlgorithms)
	for i, kind := range plan.Selectable {
		banned[kind] = sets[i]
	}
	return banned, err
}

func (s *Settings) parseAlgo(text string) (err error) {
	s.Algo, err = ParseAlgo(text)
	return err
}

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

// bannedAlgorithms returns what a list rules out. Algorithms and forms are judged apart: a list that names only a form rules
// out no algorithm, and one that names only algorithms rules out no form.
func bannedAlgorithms(list string) (banned plan.NameSet, _ error) {
	names, negated := splitList(list)
	if len(names) == 0 {
		return 0, errors.New("an entry names no algorithm")
	}
	named, err := bitsOf[plan.NameSet](names, plan.Names())
	if err != nil {
		return 0, err
	}
	if named.Has("pat") { // NCCL's name for its log-step schedules
		named |= plan.SetOf("halving")
	}
	if named.Has("collnet") || named.Has("collnetchain") { // goccl has one way to use reducing servers
		named |= plan.SetOf(plan.CollNet)
	}
	if negated {
		return named, nil
	}
	forms := plan.SetOf(plan.FlatForm, plan.HierarchicalForm)
	for _, class := range []plan.NameSet{forms, ^forms} {
		if named&class != 0 {
			banned |= class &^ named
		}
	}
	return banned, nil
}

// bitsOf sets bit i if names has known[i]. Any other name is an error.
func bitsOf[Set ~uint8 | ~uint32](names, known []string) (set Set, _ error) {
	for _, name := range names {
		bit := slices.Index(known, name)
		if bit < 0 {
			return 0, errors.Errorf("%q is not one of %s", name, strings.Join(known, ", "))
		}
		set |= 1 << bit
	}
	return set, nil
}
