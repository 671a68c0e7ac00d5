package core

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/internal/handshake"
	"goccl/internal/netif"
	"goccl/transport"
	"goccl/transport/fabric"
)

// maxOnHost is the limit on ranks that share memory, since every pair of them has a link.
const maxOnHost = 1024

// island is what ranks must have in common to share memory, which they pass over an abstract Unix socket.
type island struct {
	hostID  string
	network netif.NetworkID
	user    uint32
	alone   int // one more than the rank, if it shares with nobody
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
	default:
		return "NCCL_SHM_DISABLE is set"
	}
}

// locate numbers the islands, which schedules call hosts.
func (c *Comm) locate(cards []card) (hosts []int32, err error) {
	numbers, sizes, islands := map[island]int32{}, map[island]int{}, make([]island, c.size)
	for rank, card := range cards {
		at := island{hostID: c.group.Load().Member(rank).HostID, network: card.Network, user: card.User}
		if card.NoSharedMemory {
			at.alone = rank + 1
		}
		if sizes[at]++; sizes[at] == 1 {
			numbers[at] = int32(len(numbers))
		} else if sizes[at] > maxOnHost {
			return nil, fault.New(fault.InvalidUsage, "at most %d ranks can share a host; %s is one more",
				maxOnHost, c.describe(rank))
		}
		hosts, islands[rank] = append(hosts, numbers[at]), at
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

// way is how a communicator's hosts talk. Every rank works out the same one.
type way struct {
	name    string
	network transport.Network
	address func(*card) []byte
	link    plan.Link
}

func (c *Comm) chooseWay(cards []card) (way, error) {
	slowest := func(speed func(*card) float32) (least float64) {
		for i := range cards {
			if s := float64(speed(&cards[i])); s > 0 && (least == 0 || s < least) {
				least = s
			}
		}
		return least
	}
	without := slices.IndexFunc(cards, func(other card) bool { return !fabric.CanTalk(cards[c.rank].fabric, other.fabric) })
	if without < 0 {
		link := plan.RDMA(slowest(func(c *card) float32 { return c.FabricSpeed }))
		return way{"libfabric", c.endpoint.fabric, func(c *card) []byte { return c.fabric }, link}, nil
	}
	if c.endpoint.fabric != nil {
		c.log.Sugar().Warnf("using TCP, since %s does not have this rank's libfabric provider", c.describe(without))
	} else if c.endpoint.noFabric != nil {
		c.log.Sugar().Warnf("using TCP, since libfabric failed: %v", c.endpoint.noFabric)
	}
	if c.endpoint.tcp == nil {
		return way{}, fault.Wrap(fault.System, c.endpoint.noTCP, "%s cannot listen for other hosts", c.describe(c.rank))
	}
	if deaf := slices.IndexFunc(cards, func(other card) bool { return len(other.tcp) == 0 }); deaf >= 0 {
		return way{}, fault.New(fault.System, "%s cannot listen for other hosts; is its GOCCL_PORT_RANGE full?", c.describe(deaf))
	}
	link := plan.Loopback
	if slices.ContainsFunc(cards, func(other card) bool { return other.Network != cards[0].Network }) {
		link = plan.TCP(slowest(func(c *card) float32 { return c.TCPSpeed }))
	}
	return way{"TCP", c.endpoint.tcp, func(c *card) []byte { return c.tcp }, link}, nil
}

func (c *Comm) connect(ctx context.Context, cards []card, secret handshake.Secret, settings *config.Settings) error {
	c.job = cmp.Or(strings.TrimRight(string(cards[0].Job[:]), "\x00"), c.id)
	hosts, err := c.locate(cards)
	if err != nil {
		return err
	}
	far, hostCount := way{name: "none"}, int(slices.Max(hosts))+1
	if hostCount > 1 {
		if far, err = c.chooseWay(cards); err != nil {
			return err
		}
	}
	names := make([]uint32, c.size)
	for rank := range cards {
		var link transport.Link
		if names[rank] = cards[rank].Name; hosts[rank] == hosts[c.rank] {
			err = c.withRank(ctx, rank, func(ctx context.Context) (err error) {
				link, err = c.endpoint.Connect(ctx, cards[rank].Address, secret)
				return err
			})
		} else if link, err = far.network.Connect(far.address(&cards[rank]), c.secretName); err != nil {
			err = fault.Wrap(fault.System, err, "rank %d cannot link to %s", c.rank, c.describe(rank))
		}
		if err != nil {
			return err
		}
		if c.links, c.actors = append(c.links, link), append(c.actors, cards[rank].Actor); hosts[rank] == hosts[c.rank] && rank != c.rank {
			c.nearby = append(c.nearby, rank)
		}
	}
	planner := plan.NewPlanner(
		plan.Cluster{Hosts: hosts, Network: far.link, Memory: plan.MemorySpeed, Crowding: crowding(cards)}, cards[0].Rules)
	for kind := call.AllReduce; kind <= call.ReduceScatter; kind++ {
		if !planner.Obeys(kind) {
			c.log.Named("TUNING").Sugar().Infof("NCCL_ALGO allows no algorithm that goccl has for %v; falling back to its own choice", kind)
		}
	}
	c.host.Connect(c.links, names, planner)
	if err := c.connectGPU(ctx, cards, planner, secret, settings); err != nil {
		return err
	}
	c.startTracing(settings, hostCount)
	c.log.Named("INIT").Info("connected", zap.Int("ranks", c.size), zap.Int("hosts", hostCount),
		zap.String("inside a host", "shared memory"), zap.String("between hosts", far.name),
		zap.Float64("GB/s", far.link.Speed/1e9))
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
