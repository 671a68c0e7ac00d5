package mesh

import (
	"context"
	"slices"

	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/transport"
	"goccl/transport/tcp"
)

const tcpName = "TCP"

// networkKinds are the ways to reach a rank that shares no memory with this one, best first.
var networkKinds = []networkKind{
	{name: "libfabric", open: openFabric, connect: (*Mesh).connectFabric},
	{name: tcpName, open: func(b transport.Doorbell, o *options) (network, error) { return tcp.Open(b, o.tcp) }},
}

// networkKind is one transport between hosts.
type networkKind struct {
	name string

	// open is called once for each endpoint. It returns nil, with or without an error, if this process cannot use the network.
	open func(transport.Doorbell, *options) (network, error)

	// connect is nil for most networks, whose addresses travel in the peer infos: see connectByAddress.
	connect func(*Mesh, context.Context, openNetwork, *layout) (remoteLinks, error)
}

type network interface {
	transport.Network

	// Speed is in bytes a second, or 0 if it is not known.
	Speed() float64
}

// openNetwork is an endpoint's attempt to open a kind of network.
type openNetwork struct {
	kind    networkKind
	network       // nil if it could not be opened,
	err     error // and why not. That matters only to a communicator that needs it.
}

// remoteLinks is the links that one network gives a rank. The zero value has none.
type remoteLinks struct {
	byRank map[int]transport.Remote
	cost   plan.Link
}

func (r remoteLinks) close() {
	for _, link := range r.byRank {
		link.Close()
	}
}

// connectByAddress links every rank that has no link yet, over the network with the given index. Any network but the last steps aside
// unless every rank has opened it. The last one has nothing to fall back on, so it names a rank that has not.
func (m *Mesh) connectByAddress(index int, l *layout) (links remoteLinks, err error) {
	n := m.endpoint.networks[index]
	lacks := func(p PeerInfo) bool { return len(p.networks[index].address) == 0 }
	if index < len(m.endpoint.networks)-1 && slices.ContainsFunc(l.peers, lacks) {
		return links, nil
	}
	links = remoteLinks{byRank: map[int]transport.Remote{}, cost: costByAddress(l.peers, index)}
	for _, rank := range l.unlinked() {
		if n.network == nil {
			return links, fault.Wrap(fault.System, n.err, "%s cannot listen for other hosts", m.ranks.Describe(m.rank))
		}
		if lacks(l.peers[rank]) {
			return links, fault.New(fault.System, "%s cannot listen for other hosts; is its GOCCL_PORT_RANGE full?", m.ranks.Describe(rank))
		}
		link, err := n.Connect(l.peers[rank].networks[index].address, m.secret.Name())
		if err != nil {
			return links, fault.Wrap(fault.System, err, "rank %d cannot link to %s", m.rank, m.ranks.Describe(rank))
		}
		links.byRank[rank] = link
	}
	return links, nil
}

// costByAddress describes such a network to the planner: as TCP, at the speed of the slowest rank.
func costByAddress(peers []PeerInfo, index int) plan.Link {
	if inOneNamespace(peers) {
		return plan.Loopback
	}
	speeds := make([]float64, len(peers))
	for rank, p := range peers {
		speeds[rank] = float64(p.networks[index].speed)
	}
	return plan.TCP(slowest(speeds))
}

// inOneNamespace reports whether the ranks' traffic stays on one loopback interface.
func inOneNamespace(peers []PeerInfo) bool {
	return !slices.ContainsFunc(peers, func(other PeerInfo) bool { return other.Namespace != peers[0].Namespace })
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
