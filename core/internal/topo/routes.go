package topo

import (
	"slices"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
)

const maxChannels, maxRouted = 32, 128

// Channel is one ring and one tree. Every host is like this one.
type Channel struct {
	// Ring lists the host's GPUs. The last sends to the first, of this host or the next. The tree is the same GPUs as a
	// chain, whose first is the host's place in the double binary tree of hosts.
	Ring []string `json:"ring"`
	Hops []Hop    `json:"hops"` // between those GPUs

	In  *Crossing `json:"in,omitempty"` // with several hosts
	Out *Crossing `json:"out,omitempty"`
}

// Hop is how one GPU sends to another of its host.
type Hop struct {
	From string `json:"from"`
	To   string `json:"to"`
	Path string `json:"path"`
	Peer bool   `json:"peer"` // or else through host memory
}

// Crossing is how a GPU reaches the network.
type Crossing struct {
	GPU       string `json:"gpu"`
	Relay     string `json:"relay,omitempty"` // PXN: the GPU beside the adapter, reached over NVLink
	Adapter   string `json:"adapter"`
	Path      string `json:"path"`      // to the adapter, from the relay if there is one
	GPUDirect bool   `json:"gpudirect"` // NCCL_NET_GDR_LEVEL allows it
}

type router struct {
	config.Routing
	gpus, adapters []Device
	nearest        []int
}

// Route plans the channels for a job with a rank on each GPU of some hosts like m.
func (m *Machine) Route(hosts int, rules config.Routing) ([]Channel, error) {
	r := router{Routing: rules, gpus: m.Devices(GPU), adapters: m.Devices(NIC)}
	switch {
	case len(r.gpus) == 0 || len(r.gpus) > maxRouted:
		return nil, errors.Errorf("routes need 1 to %d GPUs, and the machine has %d", maxRouted, len(r.gpus))
	case hosts > 1 && len(r.adapters) == 0:
		return nil, errors.New("routes between hosts need a network adapter, and the machine has none")
	}
	r.nearest = NearestAdapters(r.gpus, r.adapters)
	var (
		rings    [][]int
		channels []Channel
	)
	linked := r.PeerLevel >= config.NVL && len(r.gpus) > 1
	if linked {
		rings = nvlinkRings(r.gpus, maxChannels)
	}
	if hosts == 1 {
		if rings == nil {
			rings = [][]int{nearestRing(r.gpus, 0)}
		}
		for _, ring := range rings {
			channels = append(channels, r.channel(ring, len(ring) > 1))
		}
		return channels, nil
	}
	// A channel for each adapter in use, which enters a host at that adapter's GPU.
	for adapter := range r.adapters {
		entry := r.gpuOf(adapter)
		if entry < 0 || len(channels) == maxChannels {
			continue
		}
		var path []int
		if rings != nil {
			ring := rings[len(channels)%len(rings)]
			at := slices.Index(ring, entry)
			path = slices.Concat(ring[at:], ring[:at])
		} else if linked {
			path = nvlinkPath(r.gpus, entry)
		}
		if path == nil {
			path = nearestRing(r.gpus, entry)
		}
		c := r.channel(path, false)
		c.In, c.Out = r.crossing(entry, adapter), r.exit(path[len(path)-1], entry)
		channels = append(channels, c)
	}
	return channels, nil
}

// gpuOf returns the nearest of the GPUs that use an adapter, or -1.
func (r *router) gpuOf(adapter int) int {
	best := -1
	for gpu, used := range r.nearest {
		if used == adapter && (best < 0 || r.distance(gpu, adapter) < r.distance(best, adapter)) {
			best = gpu
		}
	}
	return best
}

func (r *router) channel(ring []int, closed bool) Channel {
	c := Channel{Hops: []Hop{}}
	for i, g := range ring {
		from, to := r.gpus[g], r.gpus[ring[(i+1)%len(ring)]]
		if c.Ring = append(c.Ring, from.Name); i+1 < len(ring) || closed {
			path := Between(from.Node, to.Node)
			c.Hops = append(c.Hops, Hop{from.Name, to.Name, path.String(), path.Level <= r.PeerLevel})
		}
	}
	return c
}

func (r *router) distance(gpu, adapter int) config.Level {
	return Between(r.gpus[gpu].Node, r.adapters[adapter].Node).Level
}

func (r *router) crossing(gpu, adapter int) *Crossing {
	level := r.distance(gpu, adapter)
	return &Crossing{GPU: r.gpus[gpu].Name, Adapter: r.adapters[adapter].Name, Path: level.String(), GPUDirect: level <= r.DirectLevel}
}

// exit leaves by the adapter at which the next host is entered, so that the data stays on one rail of the network. A GPU
// that is far from that adapter, and cannot relay, uses its own.
func (r *router) exit(gpu, entry int) *Crossing {
	rail := r.nearest[entry]
	linked := Between(r.gpus[gpu].Node, r.gpus[entry].Node).Level == config.NVL && r.PeerLevel >= config.NVL
	switch {
	case r.distance(gpu, rail) <= config.PXB:
		return r.crossing(gpu, rail)
	case linked && !r.NoPXN && r.distance(entry, rail) <= config.PXB:
		relayed := r.crossing(entry, rail)
		relayed.GPU, relayed.Relay = r.gpus[gpu].Name, relayed.GPU
		return relayed
	case r.distance(gpu, rail) == r.distance(gpu, r.nearest[gpu]):
		return r.crossing(gpu, rail)
	default:
		return r.crossing(gpu, r.nearest[gpu])
	}
}
