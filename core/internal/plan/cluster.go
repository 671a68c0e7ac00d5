package plan

import "slices"

// Cluster is where a communicator's ranks are, and what joins them. All of its ranks must hold equal values.
type Cluster struct {
	// Hosts says, by rank, which host it is on. Hosts are numbered in order of first appearance, and the ranks of one
	// share memory.
	Hosts []int32

	// Sites says, by rank, which group of hosts it is in. It is nil unless the link Between sites is much worse than the Network in one.
	Sites   []int32
	Between Link // its Speed is into and out of each site

	Network Link
	Memory  float64 // bytes a second that a rank can read or write; 0 if that is no limit

	// Crowding is how many ranks share a core, on the machine where most do. Above 1, all ranks' work counts.
	Crowding float64

	// Ideal leaves out what the host engine's tiles cost, as for a link that a GPU keeps full.
	Ideal bool

	// Forwards says that a rank can cheaply pass on its neighbours' blocks, as GPUs with NVLink can.
	Forwards bool
}

// Link is how hosts talk. Times are seconds.
type Link struct {
	Speed    float64 // bytes of payload a second, into and out of each host; 0 if that is no limit
	Latency  float64 // of one message
	Overhead float64 // of a rank's own time, to send or receive one
	Copying  float64 // bytes a second that a rank can send or receive; 0 if that costs it nothing
}

// What is assumed of hardware, measured with 2 and 8 ranks on a recent x86 server.
const (
	MemorySpeed = 30e9

	sharedLatency, sharedOverhead = 1.4e-6, 0.09e-6

	// Each other rank on a core adds this to a message's overhead, by evicting the link from the caches. It was measured with up to 20.
	evictionOverhead = 0.02e-6
)

// TCP is a network whose interfaces have the given speed, or 0 if it is unknown.
func TCP(speed float64) Link {
	const payload, usual = 1448.0 / 1514, 25e9 / 8 // of an Ethernet frame
	if speed == 0 {
		speed = usual
	}
	return Link{Speed: speed * payload, Latency: 15e-6, Overhead: 6e-6, Copying: 6e9}
}

// Loopback is TCP inside one machine.
var Loopback = Link{Latency: 3e-6, Overhead: 6e-6, Copying: 6e9}

// RDMA is a network of adapters with the given speed, or 0 if it is unknown. Its figures come from data sheets, and were not
// measured.
func RDMA(speed float64) Link {
	if speed == 0 {
		speed = 100e9 / 8
	}
	return Link{Speed: speed, Latency: 3e-6, Overhead: 0.5e-6}
}

// OneHost is a cluster whose ranks all share memory.
func OneHost(ranks int) Cluster { return Cluster{Hosts: make([]int32, ranks), Memory: MemorySpeed} }

// grouping sorts ranks into teams, each of which acts as one towards the others.
type grouping struct {
	teams       [][]int
	team, place []int // by rank: its team, and its index in that team
}

func newGrouping(teams [][]int) *grouping {
	n := len(slices.Concat(teams...))
	g := &grouping{teams: teams, team: make([]int, n), place: make([]int, n)}
	for t, members := range teams {
		for place, rank := range members {
			g.team[rank], g.place[rank] = t, place
		}
	}
	return g
}

func byHost(hosts []int32) *grouping {
	teams := make([][]int, slices.Max(hosts)+1)
	for rank, host := range hosts {
		teams[host] = append(teams[host], rank)
	}
	return newGrouping(teams)
}

// singletons makes a team of each rank, in the given order.
func singletons(order []int) *grouping { return newGrouping(slices.Collect(slices.Chunk(order, 1))) }

// delegate is the member of a team that handles the pieces which the rank owner owns. It has the same index in its team as
// owner, so the traffic between hosts is spread over their ranks.
func (g *grouping) delegate(team, owner int) int {
	members := g.teams[team]
	return members[g.place[owner]%len(members)]
}

// sizes returns those of the smallest and the largest team.
func (g *grouping) sizes() (least, most int) {
	least = len(g.teams[0])
	for _, members := range g.teams {
		least, most = min(least, len(members)), max(most, len(members))
	}
	return least, most
}
