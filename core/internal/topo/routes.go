package topo

import (
	"github.com/pkg/errors"

	"goccl/core/internal/config"
)

const maxChannels, maxRouted = 32, 128

// Channel is one ring and one tree through a host's GPUs. All hosts are taken to be alike.
type Channel struct {
	// Ring lists the host's GPUs. In a job on one host, the last sends to the first. Otherwise they are a chain, whose
	// first stands for the host in the ring, or the double binary tree, of hosts.
	Ring []string `json:"ring"`
	Hops []Hop    `json:"hops"` // between those GPUs

	Network *Crossing `json:"network,omitempty"` // with several hosts
}

// Hop is how one GPU sends to another of its host.
type Hop struct {
	From string `json:"from"`
	To   string `json:"to"`
	Path string `json:"path"`
	Peer bool   `json:"peer"` // or else through host memory
}

// Crossing is how a channel's first GPU reaches the network.
type Crossing struct {
	Adapter   string `json:"adapter"`
	Path      string `json:"path"`
	GPUDirect bool   `json:"gpudirect"` // NCCL_NET_GDR_LEVEL allows it
	PXN       bool   `json:"pxn"`       // the other GPUs relay their all-to-all blocks through it
}

// Route plans the channels for a job with a rank on each GPU of some hosts like m.
func (m *Machine) Route(hosts int, rules config.Routing) (channels []Channel, _ error) {
	gpus, adapters := GPUs(m.Devices(GPU)), m.Devices(NIC)
	linked := rules.PeerLevel >= config.NVL
	switch {
	case len(gpus) == 0 || len(gpus) > maxRouted:
		return nil, errors.Errorf("routes need 1 to %d GPUs, and the machine has %d", maxRouted, len(gpus))
	case hosts > 1 && len(adapters) == 0:
		return nil, errors.New("routes between hosts need a network adapter, and the machine has none")
	case hosts == 1:
		for _, ring := range gpus.Rings(linked, maxChannels) {
			channels = append(channels, gpus.channel(ring, len(ring) > 1, rules))
		}
		return channels, nil
	}
	nearest, relays := NearestAdapters(gpus, adapters), linked && !rules.NoPXN && gpus.allLinked()
	for first, chain := range gpus.Chains(linked) {
		c, adapter := gpus.channel(chain, false, rules), adapters[nearest[first]]
		level := Between(gpus[first].Node, adapter.Node).Level
		c.Network = &Crossing{adapter.Name, level.String(), level <= rules.DirectLevel, relays}
		channels = append(channels, c)
	}
	return channels, nil
}

func (g GPUs) allLinked() bool {
	for a := range g {
		for b := range a {
			if g.Level(a, b) != config.NVL {
				return false
			}
		}
	}
	return len(g) > 1
}

func (g GPUs) channel(ring []int, closed bool, rules config.Routing) Channel {
	c := Channel{Hops: []Hop{}}
	for i, gpu := range ring {
		from, to := g[gpu], g[ring[(i+1)%len(ring)]]
		c.Ring = append(c.Ring, from.Name)
		if i+1 < len(ring) || closed {
			path := Between(from.Node, to.Node)
			c.Hops = append(c.Hops, Hop{from.Name, to.Name, path.String(), path.Level <= rules.PeerLevel})
		}
	}
	return c
}
