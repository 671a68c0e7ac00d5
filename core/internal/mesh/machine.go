package mesh

import (
	"os"
	"strings"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/topo"
	"goccl/transport/fabric"
)

// Hardware is how a Machine learns what it has.
type Hardware struct {
	// HasAdapters reports whether there is an RDMA adapter.
	HasAdapters func() bool

	// CurrentGPU returns the GPUs and the calling thread's own. For a thread that has none, the ordinal is out of range.
	CurrentGPU func() (all []cuda.Device, ordinal int)
}

// Machine is the hardware that a process runs on, and the endpoints that it has opened there.
type Machine struct {
	hardware   Hardware
	networks   []networkKind
	lastNearby atomic.Value // of nearbyAdapters, for threads that have no GPU of their own, such as those that split a communicator

	mu        sync.Mutex
	endpoints []*endpoint
}

// ThisMachine has the real hardware.
var ThisMachine = NewMachine(Hardware{})

// NewMachine takes the real hardware for each field that is nil.
func NewMachine(h Hardware) *Machine {
	if h.HasAdapters == nil {
		h.HasAdapters = fabric.HasAdapters
	}
	if h.CurrentGPU == nil {
		h.CurrentGPU = currentGPU
	}
	return &Machine{hardware: h, networks: networkKinds}
}

func currentGPU() (all []cuda.Device, ordinal int) {
	ordinal, ok := cuda.Current()
	if ok {
		all, _ = cuda.Devices()
	}
	return all, ordinal
}

// nearbyAdapters lists the RDMA adapters, nearest first, as seen from the calling thread's GPU. It is empty until the process has used
// a GPU.
func (mc *Machine) nearbyAdapters(settings *config.Settings) string {
	if settings.NoRDMA || !mc.hardware.HasAdapters() {
		return ""
	}
	if devices, ordinal := mc.hardware.CurrentGPU(); ordinal < len(devices) {
		if m, err := topo.Discover(settings.TopologyFile, topo.Merge(nil, devices)); err == nil {
			names := strings.Join(m.PortsNear(devices[ordinal].BusID), ",")
			mc.lastNearby.Store(names)
			return names
		}
	}
	names, _ := mc.lastNearby.Load().(string)
	return names
}

// DescribeTopology logs the machine's topology, and rank 0 writes it where NCCL_TOPO_DUMP_FILE says. Nothing else depends on it, so an
// error is only a warning.
func DescribeTopology(settings *config.Settings, rank int, log *zap.Logger) {
	dump := settings.TopologyDump != "" && rank == 0
	log = log.Named("GRAPH")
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
