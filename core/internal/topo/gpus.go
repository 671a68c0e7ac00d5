package topo

import (
	"cmp"
	"slices"

	"goccl/core/internal/config"
)

// GPUs are some of a machine's GPUs. Rings and chains name them by their indexes here.
type GPUs []Device

// Among finds a job's GPUs by their bus ids. If neither NVML nor a file has given any of them an NVLink, it takes the links
// from linked, which asks the driver.
func (m *Machine) Among(busIDs []string, linked func(a, b int) bool) GPUs {
	gpus := make(GPUs, len(busIDs))
	for i, id := range busIDs {
		gpus[i].Node = m.at(BusID(id))
		if gpus[i].Node == nil {
			gpus[i].Node = m.cpu(0).addChild(&Node{Kind: GPU, BusID: BusID(id)})
		}
	}
	if !slices.ContainsFunc(gpus, func(d Device) bool { return d.NVLinks != nil }) {
		for i, a := range gpus {
			for j, b := range gpus {
				if a.Node != b.Node && linked(i, j) {
					a.NVLinks = append(a.NVLinks, NVLink{Target: b.BusID, Count: 1})
				}
			}
		}
	}
	return gpus
}

// Level is how far apart two of them are.
func (g GPUs) Level(a, b int) config.Level { return Between(g[a].Node, g[b].Node).Level }

// Rings returns from one to most rings through all the GPUs. They follow NVLinks if linked is set and the links make a ring.
func (g GPUs) Rings(linked bool, most int) [][]int {
	if linked && len(g) > 1 {
		if rings := nvlinkRings(g, most); rings != nil {
			return rings
		}
	}
	return [][]int{nearestRing(g, 0)}
}

// Chains returns, for each GPU up to the limit on channels, a path from it through all the others. The paths are spread over
// the NVLink rings, if there are any.
func (g GPUs) Chains(linked bool) (chains [][]int) {
	var rings [][]int
	linked = linked && len(g) > 1
	if linked {
		rings = nvlinkRings(g, min(len(g), maxChannels))
	}
	for first := range min(len(g), maxChannels) {
		var chain []int
		if rings != nil {
			ring := rings[first%len(rings)]
			at := slices.Index(ring, first)
			chain = slices.Concat(ring[at:], ring[:at])
		} else if linked {
			chain = nvlinkPath(g, first)
		}
		if chain == nil {
			chain = nearestRing(g, first)
		}
		chains = append(chains, chain)
	}
	return chains
}

// PortsNear names the adapters' ports in the order in which a GPU would use them: its own adapter's, and then by distance.
func (m *Machine) PortsNear(busID string) (names []string) {
	gpus, adapters := m.Devices(GPU), m.Devices(NIC)
	gpu := slices.IndexFunc(gpus, func(d Device) bool { return d.BusID == BusID(busID) })
	if gpu < 0 {
		return nil
	}
	own := NearestAdapters(gpus, adapters)[gpu]
	if own < 0 {
		return nil
	}
	adapters = slices.Concat(adapters[own:own+1], adapters[:own], adapters[own+1:])
	slices.SortStableFunc(adapters[1:], func(a, b Device) int {
		return cmp.Compare(Between(gpus[gpu].Node, a.Node).Level, Between(gpus[gpu].Node, b.Node).Level)
	})
	for _, adapter := range adapters {
		for _, port := range adapter.Ports {
			names = append(names, port.Name)
		}
	}
	return names
}
