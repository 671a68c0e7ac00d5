package core

import (
	"strings"
	"sync/atomic"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/topo"
	"goccl/transport/fabric"
)

// Tests put doubles here.
var hasAdapters, currentGPU = fabric.HasAdapters, func() (all []cuda.Device, ordinal int) {
	ordinal, ok := cuda.Current()
	if ok {
		all, _ = cuda.Devices()
	}
	return all, ordinal
}

// lastNearby serves threads that have no GPU of their own, such as those that split a communicator.
var lastNearby atomic.Value

// nearbyAdapters lists the RDMA adapters, nearest first, as seen from the calling thread's GPU. It is empty until the
// process has used one.
func nearbyAdapters(settings *config.Settings) string {
	if settings.NoRDMA || !hasAdapters() {
		return ""
	}
	if devices, ordinal := currentGPU(); ordinal < len(devices) {
		if m, err := topo.Discover(settings.TopologyFile, topo.Merge(nil, devices)); err == nil {
			names := strings.Join(m.PortsNear(devices[ordinal].BusID), ",")
			lastNearby.Store(names)
			return names
		}
	}
	names, _ := lastNearby.Load().(string)
	return names
}
