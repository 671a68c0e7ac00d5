package topo

import (
	"os"
	"slices"

	"goccl/core/internal/cuda"
)

// virtualTopology is where NVIDIA's topology daemon writes its file.
const virtualTopology = "/var/run/nvidia-topologyd/virtualTopology.xml"

// Discover describes this machine, with a file laid over it if one is named or the daemon has written one.
func Discover(file string, gpus []GPUInfo) (*Machine, error) {
	found := Probe("/sys", gpus)
	if file == "" {
		if _, err := os.Stat(virtualTopology); err != nil {
			return found, nil //nolint:nilerr // most machines have none
		}
		file = virtualTopology
	}
	hosts, err := ReadHosts(file)
	if err != nil {
		return nil, err
	}
	m := bestMatch(hosts, found)
	m.Overlay(found)
	return m, nil
}

// bestMatch picks the first of the hosts that have the most of this machine's devices. A host_hash is no guide, since NCCL
// makes it from the boot id.
func bestMatch(hosts []*Machine, found *Machine) *Machine {
	devices := found.Devices(GPU, NIC)
	shared := func(host *Machine) (count int) {
		for _, d := range devices {
			if host.at(d.BusID) != nil {
				count++
			}
		}
		return count
	}
	return slices.MaxFunc(hosts, func(a, b *Machine) int { return shared(a) - shared(b) })
}

// Merge adds what the driver knows to what NVML does. Their orders differ, and the driver shows only the visible GPUs. A
// MIG instance has a UUID of its own, and its GPU's bus id.
func Merge(gpus []GPUInfo, devices []cuda.Device) []GPUInfo {
	for ordinal, d := range devices {
		i := slices.IndexFunc(gpus, func(c GPUInfo) bool { return c.UUID == d.Name() })
		if i < 0 {
			i = slices.IndexFunc(gpus, func(c GPUInfo) bool { return c.BusID == BusID(d.BusID) })
		}
		if i < 0 {
			i = len(gpus)
			gpus = append(gpus, GPUInfo{UUID: d.Name(), Model: d.Model, BusID: BusID(d.BusID), SM: d.SM})
		}
		gpus[i].Ordinals = append(gpus[i].Ordinals, ordinal)
	}
	return gpus
}
