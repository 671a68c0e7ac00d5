package mesh

import (
	"context"
	"slices"

	"go.uber.org/zap"

	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/internal/exit"
	"goccl/transport"
)

// layout is what Connect has worked out so far.
type layout struct {
	peers   []PeerInfo
	domains []int32          // each rank's shared-memory domain
	links   []transport.Link // nil where there is none yet
}

func (l *layout) unlinked() (ranks []int) {
	for rank, link := range l.links {
		if link == nil {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Connect makes the links, and describes them for the planner. Every rank calls it, with everyone's peer info.
func (m *Mesh) Connect(ctx context.Context, ranks Ranks, peers []PeerInfo) (cluster plan.Cluster, err error) {
	m.ranks = ranks
	if err := m.checkPeers(peers); err != nil {
		return cluster, err
	}
	l := &layout{peers: peers, links: make([]transport.Link, len(peers))}
	if l.domains, err = m.findDomains(peers); err != nil {
		return cluster, err
	}
	err = m.linkByMemory(ctx, l)
	var name string
	cluster = plan.Cluster{Hosts: l.domains, Memory: plan.MemorySpeed, Crowding: ranksPerCore(peers)}
	if err == nil {
		name, cluster.Network, err = m.linkByNetworks(ctx, l)
	}
	m.mu.Lock()
	m.links = l.links // after a failure too, so that Close finds them
	m.mu.Unlock()
	if err == nil && m.tcp() != nil && !inOneNamespace(peers) {
		m.allowIndirect()
		exit.NeedHook()
	}
	if err == nil && name == tcpName {
		err = m.measure(ctx, l, &cluster)
	}
	if err != nil {
		return cluster, err
	}
	m.log.Named("INIT").Info("connected", zap.Int("ranks", len(peers)), zap.Int("hosts", int(slices.Max(l.domains))+1),
		zap.String("inside a host", "shared memory"), zap.String("between hosts", name), zap.Float64("GB/s", cluster.Network.Speed/1e9))
	return cluster, nil
}

// linkByMemory links the ranks of this one's domain, itself included.
func (m *Mesh) linkByMemory(ctx context.Context, l *layout) error {
	for rank, info := range l.peers {
		m.addresses = append(m.addresses, info.Address)
		if l.domains[rank] != l.domains[m.rank] {
			continue
		}
		ctx, cancel := m.ranks.UntilGone(ctx, rank)
		link, err := m.endpoint.Connect(ctx, info.Address, m.secret)
		cancel()
		if err != nil {
			return m.cannotShare(rank, err)
		}
		l.links[rank] = link
		if rank != m.rank {
			m.nearby = append(m.nearby, rank)
		}
	}
	return nil
}

// linkByNetworks offers the remaining ranks to each network in turn. It returns the name and cost of the first that took any.
func (m *Mesh) linkByNetworks(ctx context.Context, l *layout) (name string, cost plan.Link, err error) {
	const none = "none"
	name = none
	for index, n := range m.endpoint.networks {
		if len(l.unlinked()) == 0 {
			break
		}
		var made remoteLinks
		if n.kind.connect != nil {
			made, err = n.kind.connect(m, ctx, n, l)
		} else {
			made, err = m.connectByAddress(index, l)
		}
		for rank, link := range made.byRank {
			l.links[rank] = link
		}
		if err != nil {
			return name, cost, err
		}
		if name == none && len(made.byRank) > 0 {
			name, cost = n.kind.name, made.cost
		}
	}
	return name, cost, nil
}

// ShareMemory gives every rank the same zeroed memory, which rank 0 makes. They must all be in one domain, and all call it.
func (m *Mesh) ShareMemory(ctx context.Context) (memory []byte, unmap func(), err error) {
	if m.rank == 0 {
		shared, culprit, err := m.endpoint.ShareControlBlock(ctx, m.addresses, m.secret, m.sharedBytes)
		if err != nil {
			return nil, nil, m.cannotShare(max(culprit, 0), err)
		}
		return shared, shared.Unmap, nil
	}
	ctx, cancel := m.ranks.UntilGone(ctx, 0)
	defer cancel()
	shared, err := m.endpoint.AwaitControlBlock(ctx, m.secret)
	if err != nil {
		return nil, nil, m.cannotShare(0, err)
	}
	return shared, shared.Unmap, nil
}

func (m *Mesh) cannotShare(rank int, cause error) error {
	return fault.Wrap(fault.System, cause, "rank %d cannot share memory with %s", m.rank, m.ranks.Describe(rank))
}
