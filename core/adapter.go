package core

import (
	"strings"
	"sync/atomic"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/topo"
	"goccl/transport/fabric"
)

// lastNearby serves threads that have no GPU of their own, such as those that split a communicator.
var lastNearby atomic.Value

// nearbyAdapters lists the RDMA adapters, nearest first, as seen from the calling thread's GPU. It is empty until the
// process has used one.
func nearbyAdapters(settings *config.Settings) string {
	if !fabric.HasAdapters() {
		return ""
	}
	if ordinal, ok := cuda.Current(); ok {
		devices, _ := cuda.Devices()
		if m, err := topo.Discover(settings.TopologyFile, topo.Merge(nil, devices)); err == nil && ordinal < len(devices) {
			names := strings.Join(m.PortsNear(devices[ordinal].BusID), ",")
			lastNearby.Store(names)
			return names
		}
	}
	names, _ := lastNearby.Load().(string)
	return names
}
