package topo

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// GPUInfo is a GPU as NVML or the driver knows it.
type GPUInfo struct {
	UUID, Model, BusID string
	SM                 int
	Ordinals           []int
	NVLinks            []NVLink
}

// Probe describes the machine whose sysfs is at root, with the given GPUs. A container's sysfs shows GPUs that it cannot
// use, so none is taken from there. If there are RDMA adapters, the others are left out.
func Probe(root string, gpus []GPUInfo) *Machine {
	s := sysfs{root: root, Machine: new(Machine)}
	for _, gpu := range gpus {
		n := s.place(gpu.BusID)
		n.Kind, n.Class = GPU, cmp.Or(n.Class, gpuClass)
		n.UUID = gpu.UUID
		n.Model = gpu.Model
		n.SM = gpu.SM
		n.Ordinals = gpu.Ordinals
		n.NVLinks = gpu.NVLinks
	}
	if !s.addAdapters("infiniband") {
		s.addAdapters("net")
	}
	slices.SortFunc(s.CPUs, func(a, b *Node) int { return a.NUMA - b.NUMA })
	return s.Machine
}

type sysfs struct {
	root string
	*Machine
}

func readLine(parts ...string) string {
	data, _ := os.ReadFile(filepath.Join(parts...)) // what is missing is not known
	return strings.TrimSpace(string(data))
}

func readNumber(parts ...string) int {
	first, _, _ := strings.Cut(readLine(parts...), " ")
	value, _ := strconv.ParseFloat(first, 64)
	return max(int(value), 0)
}

func (s sysfs) cpuOf(directory string) *Node {
	cpu := s.cpu(readNumber(directory, "numa_node"))
	cpu.Affinity = readLine(s.root, "devices/system/node/node"+strconv.Itoa(cpu.NUMA), "cpumap")
	return cpu
}

// place adds a device and the switches above it. In sysfs a switch is two bridges: its upper port, and a lower one.
func (s sysfs) place(busID string) *Node {
	if known := s.at(busID); known != nil {
		return known
	}
	directory, err := filepath.EvalSymlinks(filepath.Join(s.root, "bus/pci/devices", busID))
	if err != nil || busID == "" {
		return s.cpu(0).addChild(&Node{BusID: busID})
	}
	n := &Node{Kind: Bridge, BusID: busID}
	n.Class, _ = parseClass(readLine(directory, "class"))
	n.LaneRate, n.Lanes = parseRate(readLine(directory, "max_link_speed")), readNumber(directory, "max_link_width")
	port := filepath.Dir(directory)
	if rate, lanes := parseRate(readLine(port, "max_link_speed")), readNumber(port, "max_link_width"); rate > 0 && lanes > 0 {
		n.LaneRate, n.Lanes = min(n.LaneRate, rate), min(n.Lanes, lanes)
	}
	if upper := BusID(filepath.Base(filepath.Dir(port))); upper != "" && BusID(filepath.Base(port)) != "" {
		return s.place(upper).addChild(n)
	}
	return s.cpuOf(directory).addChild(n)
}

// addAdapters reports whether the class has any. Interfaces with no device, such as loopback and bridges, are not adapters.
func (s sysfs) addAdapters(class string) (found bool) {
	entries, _ := os.ReadDir(filepath.Join(s.root, "class", class))
	for _, entry := range entries {
		directory := filepath.Join(s.root, "class", class, entry.Name())
		device, err := filepath.EvalSymlinks(filepath.Join(directory, "device"))
		if err != nil {
			continue
		}
		port := Port{Name: entry.Name(), Speed: float64(readNumber(directory, "speed")) * 1e6 / 8}
		port.RDMA = class == "infiniband"
		if port.RDMA {
			port.Speed = float64(readNumber(directory, "ports/1/rate")) * 1e9 / 8
		}
		// A virtio interface lies one level below its PCI device.
		var n *Node
		if busID := cmp.Or(BusID(filepath.Base(device)), BusID(filepath.Base(filepath.Dir(device)))); busID != "" {
			n = s.place(busID)
		} else {
			n = s.cpuOf(device).addChild(new(Node))
		}
		n.Kind = NIC
		n.Ports = append(n.Ports, port)
		found = true
	}
	return found
}

// Overlay completes a machine from a file with what was found. The file's tree and figures win, since its purpose is to
// correct what a virtual machine shows. Devices that it lacks are added where they were found.
func (m *Machine) Overlay(found *Machine) {
	for _, d := range m.Devices(GPU, NIC, Unknown) {
		d.Absent = true
	}
	for _, d := range found.Devices(GPU, NIC) {
		n := m.findOrAdd(d.Node)
		n.Kind, n.Absent, n.Class = d.Kind, false, cmp.Or(n.Class, d.Class)
		n.UUID = d.UUID
		n.Model = d.Model
		n.SM = cmp.Or(n.SM, d.SM)
		n.Ordinals = d.Ordinals
		if n.NVLinks == nil {
			n.NVLinks = d.NVLinks
		}
		if n.Ports == nil {
			n.Ports = d.Ports
		}
	}
}

// findOrAdd returns m's node for a node of another machine. If m has none, it adds one, with its ancestors.
func (m *Machine) findOrAdd(other *Node) *Node {
	if other.Kind == CPU {
		cpu := m.cpu(other.NUMA)
		cpu.Affinity = cmp.Or(cpu.Affinity, other.Affinity)
		return cpu
	}
	sharesPort := func(n *Node) bool {
		return slices.ContainsFunc(n.Ports, func(p Port) bool {
			return slices.ContainsFunc(other.Ports, func(q Port) bool { return p.Name == q.Name })
		})
	}
	if n := cmp.Or(m.at(other.BusID), m.find(sharesPort)); n != nil {
		return n
	}
	return m.findOrAdd(other.Parent).addChild(&Node{Kind: other.Kind, BusID: other.BusID, Class: other.Class,
		LaneRate: other.LaneRate, Lanes: other.Lanes})
}
