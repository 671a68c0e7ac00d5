package topo

import (
	"cmp"
	"slices"

	"goccl/core/internal/config"
)

// Among describes the ways between some of the machine's GPUs, which it names by their places in busIDs. A job has no
// NVML, so if no file lists NVLinks it believes linked, which is the driver's word. It returns at least one ring.
func (m *Machine) Among(busIDs []string, linked func(a, b int) bool, mostRings int) (levels [][]config.Level, rings [][]int) {
	gpus := make([]Device, len(busIDs))
	for i, id := range busIDs {
		if gpus[i].Node = m.at(BusID(id)); gpus[i].Node == nil {
			gpus[i].Node = m.cpu(0).adopt(&Node{Kind: GPU, BusID: BusID(id)})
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
	for _, a := range gpus {
		var row []config.Level
		for _, b := range gpus {
			row = append(row, Between(a.Node, b.Node).Level)
		}
		levels = append(levels, row)
	}
	if rings = nvlinkRings(gpus, mostRings); rings == nil {
		rings = [][]int{nearestRing(gpus, 0)}
	}
	return levels, rings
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
