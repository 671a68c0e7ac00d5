package core

import (
	"os"

	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/topo"
)

// describeHost logs the topology, and writes it where NCCL_TOPO_DUMP_FILE says. Nothing else depends on it, so trouble
// is only a warning.
func (c *Comm) describeHost(settings *config.Settings) {
	dump, log := settings.TopologyDump != "" && c.rank == 0, c.log.Named("GRAPH")
	if !dump && settings.TopologyFile == "" && !log.Core().Enabled(zap.InfoLevel) {
		return
	}
	var devices []cuda.Device
	if cuda.Started() {
		devices, _ = cuda.Devices()
	}
	m, err := topo.Discover(settings.TopologyFile, topo.Merge(nil, devices))
	if err == nil && dump {
		err = os.WriteFile(settings.TopologyDump, []byte(m.XML()), 0o644) //nolint:gosec // it is no secret
	}
	if err != nil {
		log.Warn("topology: " + fault.From(err).Message)
		return
	}
	for _, d := range m.Devices(topo.GPU, topo.NIC) {
		log.Info("found "+d.Name, zap.String("bus id", d.BusID), zap.Int("NUMA node", d.CPU().NUMA))
	}
}
