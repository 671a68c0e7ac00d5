package core

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/plan"
	"goccl/internal/handshake"
	"goccl/internal/netif"
	"goccl/transport"
)

// maxOnHost is the limit on ranks that share memory, since every pair of them has a link.
const maxOnHost = 1024

// island is what ranks must have in common to share memory, which they pass over an abstract Unix socket.
type island struct {
	hostID  string
	network netif.NetworkID
	user    uint32
	alone   int  // one more than the rank, if it shares with nobody
	limited bool // it is alone because of its limit on a file's size
}

// apart says why two islands are not one.
func (a island) apart(b island) string {
	switch {
	case a.hostID != b.hostID:
		return "it is on another host"
	case a.network != b.network:
		return "it is in another network namespace"
	case a.user != b.user:
		return "it runs as another user"
	case a.limited || b.limited:
		return "the limit on a file's size (ulimit -f) leaves no room for shared memory"
	default:
		return "NCCL_SHM_DISABLE is set"
	}
}

// locate numbers the islands, which schedules call hosts.
func (c *Comm) locate(cards []card) (hosts []int32, err error) {
	numbers, sizes, islands := map[island]int32{}, map[island]int{}, make([]island, c.size)
	for rank, card := range cards {
		at := island{hostID: c.group.Load().Member(rank).HostID, network: card.Network, user: card.User}
		if card.NoSharedMemory || card.NoRoomToShare {
			at.alone, at.limited = rank+1, !card.NoSharedMemory
		}
		sizes[at]++
		if sizes[at] == 1 {
			numbers[at] = int32(len(numbers))
		} else if sizes[at] > maxOnHost {
			return nil, fault.New(fault.InvalidUsage, "at most %d ranks can share a host; %s is one more",
				maxOnHost, c.describe(rank))
		}
		hosts, islands[rank] = append(hosts, numbers[at]), at
	}
	if islands[c.rank].limited && c.size > 1 {
		c.warnOnce("shared memory", fmt.Sprint("using TCP in place of shared memory: ", c.endpoint.CannotShare()))
	}
	said := map[string]bool{}
	for rank, at := range islands {
		if why := at.apart(islands[c.rank]); at != islands[c.rank] && !said[why] {
			said[why] = true
			c.log.Named("NET").Sugar().Infof("%s is reached over the network: %s", c.describe(rank), why)
		}
	}
	return hosts, nil
}

// slowest returns the least of the speeds that are known, or 0.
func slowest(speeds []float64) (least float64) {
	for _, speed := range speeds {
		if speed > 0 && (least == 0 || speed < least) {
			least = speed
		}
	}
	return least
}

// tcpCost describes TCP between the ranks to the planner.
func tcpCost(cards []card) plan.Link {
	if !slices.ContainsFunc(cards, func(other card) bool { return other.Network != cards[0].Network }) {
		return plan.Loopback
	}
	speeds := make([]float64, len(cards))
	for rank := range cards {
		speeds[rank] = float64(cards[rank].TCPSpeed)
	}
	return plan.TCP(slowest(speeds))
}

func (c *Comm) linkByTCP(cards []card, rank int) (transport.Link, error) {
	if c.endpoint.tcp == nil {
		return nil, fault.Wrap(fault.System, c.endpoint.noTCP, "%s cannot listen for other hosts", c.describe(c.rank))
	}
	if len(cards[rank].tcp) == 0 {
		return nil, fault.New(fault.System, "%s cannot listen for other hosts; is its GOCCL_PORT_RANGE full?", c.describe(rank))
	}
	link, err := c.endpoint.tcp.Connect(cards[rank].tcp, c.secretName)
	if err != nil {
		return nil, fault.Wrap(fault.System, err, "rank %d cannot link to %s", c.rank, c.describe(rank))
	}
	return link, nil
}

func (c *Comm) linkByMemory(ctx context.Context, cards []card, rank int, secret handshake.Secret) (link transport.Link, err error) {
	err = c.withRank(ctx, rank, func(ctx context.Context) (err error) {
		link, err = c.endpoint.Connect(ctx, cards[rank].Address, secret)
		return err
	})
	return link, err
}

// linkAll gives the communicator a link to every rank. It takes over the links of overFabric, also when it fails.
func (c *Comm) linkAll(ctx context.Context, cards []card, hosts []int32, overFabric fabricLinks, secret handshake.Secret) (err error) {
	defer overFabric.close() // those that a failure leaves there
	for rank := range cards {
		var link transport.Link
		switch {
		case hosts[rank] == hosts[c.rank]:
			link, err = c.linkByMemory(ctx, cards, rank, secret)
		case overFabric.byRank[rank] != nil:
			link = overFabric.byRank[rank]
			delete(overFabric.byRank, rank)
		default:
			link, err = c.linkByTCP(cards, rank)
		}
		if err != nil {
			return err
		}
		c.links = append(c.links, link)
		c.actors = append(c.actors, cards[rank].Actor)
		if hosts[rank] == hosts[c.rank] && rank != c.rank {
			c.nearby = append(c.nearby, rank)
		}
	}
	return nil
}

// checkBoardLimit is for ranks of one host. Rank 0 makes the shared memory in which they arrange CUDA calls. If that would
// pass its limit on a file's size, they all go on as if it had NCCL_P2P_DISABLE set.
func (c *Comm) checkBoardLimit(cards []card) {
	size, limit := int64(shared.BoardSize(c.size)), cards[0].FileLimit
	if size <= limit {
		return
	}
	cards[0].NoP2P = true
	if c.size > 1 && cards[c.rank].MayHaveGPU {
		c.warnOnce("board", fmt.Sprintf("CUDA calls go through host memory: direct ones need a file of %d KiB, "+
			"and rank 0's limit on a file's size (ulimit -f) is %d KiB", size>>10, limit>>10))
	}
}

func (c *Comm) connect(ctx context.Context, cards []card, secret handshake.Secret, settings *config.Settings) error {
	c.job = cmp.Or(strings.TrimRight(string(cards[0].Job[:]), "\x00"), c.id)
	hosts, err := c.locate(cards)
	if err != nil {
		return err
	}
	hostCount := int(slices.Max(hosts)) + 1
	var overFabric fabricLinks
	if hostCount == 1 {
		c.checkBoardLimit(cards)
	} else if overFabric, err = c.connectFabric(ctx, cards, hosts, settings); err != nil {
		return err
	}
	network, cost := "none", plan.Link{}
	if len(overFabric.byRank) > 0 {
		network, cost = "libfabric", overFabric.cost
	} else if hostCount > 1 {
		network, cost = "TCP", tcpCost(cards)
	}
	if err := c.linkAll(ctx, cards, hosts, overFabric, secret); err != nil {
		return err
	}
	names := make([]uint32, c.size)
	for rank := range cards {
		names[rank] = cards[rank].Name
	}
	planner := plan.NewPlanner(
		plan.Cluster{Hosts: hosts, Network: cost, Memory: plan.MemorySpeed, Crowding: crowding(cards)}, cards[0].Rules)
	for kind := call.AllReduce; kind <= call.ReduceScatter; kind++ {
		if !planner.Obeys(kind) {
			c.log.Named("TUNING").Sugar().Infof("NCCL_ALGO allows no algorithm that %v may run (a ring or a tree reduces only with "+
				"GOCCL_REPRODUCIBLE=0); falling back to goccl's own choice", kind)
		}
	}
	c.host.Connect(c.links, names, planner)
	if err := c.connectGPU(ctx, cards, planner, secret, settings); err != nil {
		return err
	}
	c.startTracing(settings, hostCount)
	c.log.Named("INIT").Info("connected", zap.Int("ranks", c.size), zap.Int("hosts", hostCount),
		zap.String("inside a host", "shared memory"), zap.String("between hosts", network),
		zap.Float64("GB/s", cost.Speed/1e9))
	return nil
}

// withRank runs a step of start-up that needs another rank, and ends it if that rank goes or the communicator fails.
func (c *Comm) withRank(ctx context.Context, rank int, step func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.life, func() { cancel(context.Cause(c.life)) })()
	defer c.departures.notify(rank, func() { cancel(fault.New(fault.RankLost, "it has gone")) })()
	if err := step(ctx); err != nil {
		return c.cannotShare(rank, err)
	}
	return nil
}

func (c *Comm) cannotShare(rank int, cause error) error {
	return fault.Wrap(fault.System, cause, "rank %d cannot share memory with %s", c.rank, c.describe(rank))
}
