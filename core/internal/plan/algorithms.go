package plan

import (
	"slices"

	"goccl/core/internal/call"
)

// Algorithm is one way to run one collective.
type Algorithm struct {
	Kind   call.Kind
	Name   string // as NCCL_ALGO has it, in lower case
	traits traits
	build  func(member, *Schedule) // lists one rank's steps
}

// traits are the properties of an algorithm that cannot be read from its steps.
type traits uint8

const (
	fixedOrder    traits = 1 << iota // it can keep the fixed order of reduction; the checker proves this
	hierarchical                     // it has a second form, in which the ranks of a host act as one
	forwards                         // ranks pass on blocks whose lengths they do not know, which only GPUs can do
	followsRoutes                    // ranks talk only to their neighbours in an order that the runner may choose
	reducers                         // it has one more party, the reducing servers
	unbalanced                       // a few ranks do most of the work
)

// The names of the algorithms that the GPUs' executor treats specially.
const (
	Butterfly = "butterfly"
	Direct    = "direct"
	PXN       = "pxn"
)

// CollNet is the algorithm that uses reducing servers.
const CollNet = "collnetdirect"

// algorithms is the only list of algorithms. NCCL_ALGO, the cost model, the checker's tests and the executors all read it.
// Of two that cost the same, the earlier is chosen. A barrier is an all-reduce of nothing.
var algorithms = []*Algorithm{
	{call.AllReduce, Butterfly, fixedOrder, withRadix(member.butterfly, radix)},
	{call.AllReduce, "doubling", fixedOrder, withRadix(member.butterfly, 2)},
	{call.AllReduce, Direct, fixedOrder, member.allReduce},
	{call.AllReduce, "binomial", fixedOrder | hierarchical | unbalanced, member.binomial},
	{call.AllReduce, "eighths", fixedOrder | hierarchical, withRadix(member.halve, radix)},
	{call.AllReduce, "halving", fixedOrder | hierarchical, withRadix(member.halve, 2)},
	{call.AllReduce, "ring", hierarchical | followsRoutes, member.ring},
	{call.AllReduce, "tree", hierarchical | followsRoutes, member.doubleTree},

	{call.Broadcast, "binomial", fixedOrder | hierarchical | unbalanced, member.binomial},
	{call.Broadcast, "ring", fixedOrder | hierarchical | followsRoutes, member.chain},
	{call.Broadcast, "tree", fixedOrder | hierarchical | followsRoutes, member.doubleTree},

	{call.Reduce, "binomial", fixedOrder | hierarchical | unbalanced, member.binomial},
	{call.Reduce, Direct, fixedOrder, member.reduce},
	{call.Reduce, "eighths", fixedOrder | hierarchical, withRadix(member.halve, radix)},
	{call.Reduce, "halving", fixedOrder | hierarchical, withRadix(member.halve, 2)},
	{call.Reduce, "ring", hierarchical | followsRoutes, member.chain},
	{call.Reduce, "tree", hierarchical | followsRoutes, member.doubleTree},

	{call.AllGather, Direct, fixedOrder, member.allGather},
	{call.AllGather, "eighths", fixedOrder | hierarchical, withRadix(member.halve, radix)},
	{call.AllGather, "halving", fixedOrder | hierarchical, withRadix(member.halve, 2)},
	{call.AllGather, "ring", fixedOrder | hierarchical | followsRoutes, member.ring},

	{call.ReduceScatter, Direct, fixedOrder, member.reduceScatter},
	{call.ReduceScatter, "eighths", fixedOrder | hierarchical, withRadix(member.halve, radix)},
	{call.ReduceScatter, "halving", fixedOrder | hierarchical, withRadix(member.halve, 2)},
	{call.ReduceScatter, "ring", hierarchical | followsRoutes, member.ring},

	{call.AllToAll, Direct, fixedOrder, member.allToAll},
	{call.AllToAll, "pairwise", fixedOrder, member.allToAllPairwise},
	{call.Gather, Direct, fixedOrder, member.gather},
	{call.Scatter, Direct, fixedOrder, member.scatter},
	{call.AllToAll, PXN, fixedOrder | forwards, member.allToAllPXN},
	{call.AllReduce, CollNet, fixedOrder | reducers, member.collNet},
}

func find(kind call.Kind, name string) *Algorithm {
	return algorithms[slices.IndexFunc(algorithms, func(a *Algorithm) bool { return a.Kind == kind && a.Name == name })]
}

func withRadix(build func(member, *Schedule, int), radix int) func(member, *Schedule) {
	return func(m member, s *Schedule) { build(m, s, radix) }
}

// Ordered reports whether the algorithm can keep the fixed order of reduction.
func (a *Algorithm) Ordered() bool { return a.traits&fixedOrder != 0 }

// FollowsRoutes reports whether the algorithm is faster when GPUs with a good link are neighbours, as in a ring or a tree.
// The other algorithms use every link anyway.
func (a *Algorithm) FollowsRoutes() bool { return a.traits&followsRoutes != 0 }

func (a *Algorithm) usesReducers() bool { return a.traits&reducers != 0 }

// mayUseEveryLink reports whether a rank's calls, taken together, could send to all the others of one host. An all-reduce along one tree
// does not, since its root is always the same.
func (a *Algorithm) mayUseEveryLink() bool {
	return !a.usesReducers() && (a.Kind != call.AllReduce || a.traits&unbalanced == 0)
}

func (a *Algorithm) hasHierarchicalForm() bool { return a.traits&hierarchical != 0 }

// Selectable lists the collectives that NCCL_ALGO governs, in NCCL's order. The others are never restricted.
var Selectable = [...]call.Kind{call.Broadcast, call.Reduce, call.AllGather, call.ReduceScatter, call.AllReduce}

// The two forms of an algorithm, which NCCL_ALGO can name too.
const (
	FlatForm         = "flat"
	HierarchicalForm = "hierarchical"
)

// names lists what NCCL_ALGO accepts: the algorithms in the table, those that only NCCL has, and the forms.
var names = func() (names []string) {
	for _, a := range algorithms {
		if slices.Contains(Selectable[:], a.Kind) && !slices.Contains(names, a.Name) {
			names = append(names, a.Name)
		}
	}
	return append(names, "pat", "collnet", "collnetchain", "nvls", "nvlstree", FlatForm, HierarchicalForm)
}()

// Names lists what NCCL_ALGO accepts, in lower case.
func Names() []string { return slices.Clone(names) }

// NameSet is a set of [Names]. Bit i stands for name i.
type NameSet uint32

// SetOf ignores a name that is not one of [Names].
func SetOf(chosen ...string) (set NameSet) {
	for _, name := range chosen {
		if bit := slices.Index(names, name); bit >= 0 {
			set |= 1 << bit
		}
	}
	return set
}

// Has reports whether the set holds name.
func (set NameSet) Has(name string) bool { return set&SetOf(name) != 0 }
