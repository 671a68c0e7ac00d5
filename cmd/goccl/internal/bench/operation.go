package bench

import "strings"

const (
	root      = 0
	everyRank = -1 // as an origin: the sum over all ranks
)

// An operation says what a collective does with blocks of equal size. A reduction is a sum.
type operation struct {
	name                 string
	splitSend, splitRecv bool // the buffer has a block for each rank, rather than one
	rootSends            bool // only the root has input
	rootReceives         bool // only the root has output
	hasInPlace           bool
	// origin names the input that a block of a rank's output comes from.
	origin func(rank, block, ranks int) (fromRank, fromBlock int)
	// bus turns algorithm bandwidth into bus bandwidth, as nccl-tests does.
	bus func(ranks float64) float64
}

func whole(float64) float64                  { return 1 }
func othersShare(ranks float64) float64      { return (ranks - 1) / ranks }
func sumOfAll(int, int, int) (int, int)      { return everyRank, 0 }
func oneFromEach(_, block, _ int) (int, int) { return block, 0 }

var operations = []operation{
	{name: "all_reduce", hasInPlace: true, origin: sumOfAll,
		bus: func(ranks float64) float64 { return 2 * othersShare(ranks) }},
	{name: "broadcast", rootSends: true, hasInPlace: true, bus: whole,
		origin: func(int, int, int) (int, int) { return root, 0 }},
	{name: "reduce", rootReceives: true, hasInPlace: true, origin: sumOfAll, bus: whole},
	{name: "all_gather", splitRecv: true, hasInPlace: true, origin: oneFromEach, bus: othersShare},
	{name: "reduce_scatter", splitSend: true, hasInPlace: true, bus: othersShare,
		origin: func(rank, _, _ int) (int, int) { return everyRank, rank }},
	{name: "all_to_all", splitSend: true, splitRecv: true, bus: othersShare,
		origin: func(rank, block, _ int) (int, int) { return block, rank }},
	{name: "gather", splitRecv: true, rootReceives: true, origin: oneFromEach, bus: othersShare},
	{name: "scatter", splitSend: true, rootSends: true, bus: othersShare,
		origin: func(rank, _, _ int) (int, int) { return root, rank }},
	{name: "send_recv", bus: whole,
		origin: func(rank, _, ranks int) (int, int) { return (rank + ranks - 1) % ranks, 0 }},
}

func (o operation) names() []string { return []string{o.name} }

func (o operation) reduces() bool {
	from, _ := o.origin(0, 0, 1)
	return from == everyRank
}

func (o operation) split() bool { return o.splitSend || o.splitRecv }

var separators = strings.NewReplacer("-", "", "_", "", " ", "")

// canonical lets "all-reduce", "allreduce" and "AllReduce" be one name.
func canonical(name string) string { return separators.Replace(strings.ToLower(name)) }
