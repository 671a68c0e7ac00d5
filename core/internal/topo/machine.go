package topo

import (
	"cmp"
	"fmt"
	"slices"

	"goccl/core/internal/config"
)

// Machine is a PCIe tree for each CPU, or NUMA node.
type Machine struct {
	CPUs     []*Node
	HostHash string // tells apart the hosts of one of NCCL's dumps; may be empty
}

// Kind is what a Node is.
type Kind uint8

// The kinds. Devices are in the order in which goccl topo lists them.
const (
	GPU Kind = iota + 1
	NIC
	Unknown
	CPU
	Bridge
	NVSwitch
)

// PCI classes.
const (
	gpuClass, ethernetClass, infinibandClass = 0x030200, 0x020000, 0x020700
	bridgeClass, switchClass, powerClass     = 0x060400, 0x068000, 0x068001
)

// Node is a CPU, or something under one. What is not known is zero.
type Node struct {
	Kind     Kind
	Parent   *Node
	Children []*Node

	NUMA     int    // of a CPU
	Affinity string // its cores, as a mask

	BusID    string // as in sysfs; an adapter may have none
	Class    uint32
	LaneRate float64 // GT/s
	Lanes    int
	Absent   bool // a file lists it, but it was not found

	UUID, Model string
	SM          int   // compute capability, times ten
	Ordinals    []int // this process's CUDA devices on the GPU: several under MIG
	NVLinks     []NVLink

	Ports []Port
}

// NVLink is a GPU's links to one other device.
type NVLink struct {
	Target string // a bus id; an NVSwitch may have none
	Count  int
	Switch bool
}

// Port is an interface of an adapter.
type Port struct {
	Name  string
	Speed float64 // bytes a second
	RDMA  bool
}

func kindOf(class uint32) Kind {
	switch {
	case class>>16 == gpuClass>>16:
		return GPU
	case class>>16 == ethernetClass>>16, class>>8 == 0x0c06: // the older class of InfiniBand
		return NIC
	case class == switchClass:
		return NVSwitch
	case class>>16 == bridgeClass>>16:
		return Bridge
	default:
		return Unknown
	}
}

func (n *Node) addChild(child *Node) *Node {
	child.Parent = n
	n.Children = append(n.Children, child)
	return child
}

// CPU is the root above n.
func (n *Node) CPU() *Node {
	for n.Parent != nil {
		n = n.Parent
	}
	return n
}

func (n *Node) under(other *Node) bool {
	return n != nil && (n.Parent == other || n.Parent.under(other))
}

// RDMA reports whether an adapter is known to be capable of it.
func (n *Node) RDMA() bool {
	return n.Class == infinibandClass || slices.ContainsFunc(n.Ports, func(p Port) bool { return p.RDMA })
}

// Speed is the sum of an adapter's ports', in bytes a second.
func (n *Node) Speed() (total float64) {
	for _, p := range n.Ports {
		total += p.Speed
	}
	return total
}

func (m *Machine) cpu(numa int) *Node {
	if i := slices.IndexFunc(m.CPUs, func(n *Node) bool { return n.NUMA == numa }); i >= 0 {
		return m.CPUs[i]
	}
	m.CPUs = append(m.CPUs, &Node{Kind: CPU, NUMA: numa})
	return m.CPUs[len(m.CPUs)-1]
}

// Nodes lists parents before their children.
func (m *Machine) Nodes() (all []*Node) {
	var visit func([]*Node)
	visit = func(nodes []*Node) {
		for _, n := range nodes {
			all = append(all, n)
			visit(n.Children)
		}
	}
	visit(m.CPUs)
	return all
}

func (m *Machine) find(match func(*Node) bool) *Node {
	nodes := m.Nodes()
	if i := slices.IndexFunc(nodes, match); i >= 0 {
		return nodes[i]
	}
	return nil
}

// at returns the node with a bus id, or nil.
func (m *Machine) at(busID string) *Node {
	return m.find(func(n *Node) bool { return n.BusID == busID && busID != "" })
}

// Device is a GPU, an adapter or something unknown, with its name: GPU0, NIC0 or its bus id.
type Device struct {
	Name string
	*Node
}

// Devices lists those of the given kinds, each in the order of bus ids. Adapters that have none come last.
func (m *Machine) Devices(kinds ...Kind) (devices []Device) {
	for _, kind := range kinds {
		nodes := slices.DeleteFunc(m.Nodes(), func(n *Node) bool { return n.Kind != kind })
		slices.SortStableFunc(nodes, func(a, b *Node) int {
			const last = "~~~~~~~~~~~~~~~~~" // longer than any bus id
			x, y := cmp.Or(a.BusID, last), cmp.Or(b.BusID, last)
			return cmp.Or(len(x)-len(y), cmp.Compare(x, y))
		})
		for i, n := range nodes {
			name := n.BusID
			if kind != Unknown {
				name = fmt.Sprint(map[Kind]string{GPU: "GPU", NIC: "NIC"}[kind], i)
			}
			devices = append(devices, Device{name, n})
		}
	}
	return devices
}

// Path is the best way between two devices.
type Path struct {
	Level   config.Level
	NVLinks int
}

// String is a cell of nvidia-smi's matrix.
func (p Path) String() string {
	if p.NVLinks > 0 {
		return fmt.Sprint("NV", p.NVLinks)
	}
	if p.Level == config.LOC {
		return "X"
	}
	return p.Level.String()
}

// Between returns the best path between two devices.
func Between(a, b *Node) Path {
	if a == b {
		return Path{Level: config.LOC}
	}
	if links := directLinks(a, b) + min(a.switchLinks(), b.switchLinks()); links > 0 {
		return Path{config.NVL, links}
	}
	shared := a.Parent
	for shared != nil && !b.under(shared) {
		shared = shared.Parent
	}
	switch {
	case shared == nil:
		return Path{Level: config.SYS}
	case shared.Kind == CPU:
		return Path{Level: config.PHB}
	case a.Parent == b.Parent:
		return Path{Level: config.PIX}
	default:
		return Path{Level: config.PXB}
	}
}

func (n *Node) countLinks(match func(NVLink) bool) (count int) {
	for _, link := range n.NVLinks {
		if match(link) {
			count += link.Count
		}
	}
	return count
}

func (n *Node) switchLinks() int { return n.countLinks(func(l NVLink) bool { return l.Switch }) }

// directLinks counts the NVLinks between two GPUs. It takes the larger of the two ends' counts, because a file may list a link
// at only one.
func directLinks(a, b *Node) int {
	from := func(a, b *Node) int {
		return a.countLinks(func(l NVLink) bool { return !l.Switch && b.Kind == GPU && l.Target == b.BusID })
	}
	return max(from(a, b), from(b, a))
}

// NearestAdapters gives each GPU its adapter, by index, or -1. GPUs share one only if no other is as good.
func NearestAdapters(gpus, adapters []Device) []int {
	chosen, users := make([]int, len(gpus)), make([]int, len(adapters))
	for g, gpu := range gpus {
		// An adapter is better if it is nearer, then if it has RDMA, then if it is faster, then if fewer GPUs use it.
		compare := func(i, j int) int {
			a, b := adapters[i], adapters[j]
			return cmp.Or(cmp.Compare(Between(gpu.Node, a.Node).Level, Between(gpu.Node, b.Node).Level),
				oneIf(b.RDMA())-oneIf(a.RDMA()), cmp.Compare(b.Speed(), a.Speed()), users[i]-users[j])
		}
		best := -1
		for i, a := range adapters {
			if a.Absent && !gpu.Absent {
				continue
			}
			if best < 0 || compare(i, best) < 0 {
				best = i
			}
		}
		chosen[g] = best
		if best >= 0 {
			users[best]++
		}
	}
	return chosen
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}
