package topo

import (
	"cmp"
	"encoding/xml"
	"fmt"
	"strings"
)

// XML is the machine in the format of NCCL_TOPO_FILE, with UUIDs added.
func (m *Machine) XML() string {
	w := new(writer)
	w.element("system", func() {
		for _, cpu := range m.CPUs {
			w.node(cpu)
		}
	}, "version", 1)
	return w.String()
}

type writer struct {
	strings.Builder
	depth int
}

// element writes an element. attributes has names and values in turn, and those whose value is empty or 0 are left out.
func (w *writer) element(name string, content func(), attributes ...any) {
	indent := strings.Repeat("  ", w.depth)
	fmt.Fprintf(w, "%s<%s", indent, name)
	for i := 0; i < len(attributes); i += 2 {
		if value := attributes[i+1]; value != "" && value != 0 {
			fmt.Fprintf(w, ` %s="`, attributes[i])
			_ = xml.EscapeText(w, fmt.Append(nil, value)) // a Builder cannot fail
			w.WriteString(`"`)
		}
	}
	if content == nil {
		w.WriteString("/>\n")
		return
	}
	w.WriteString(">\n")
	w.depth++
	content()
	w.depth--
	fmt.Fprintf(w, "%s</%s>\n", indent, name)
}

func (w *writer) node(n *Node) {
	content := func() {
		w.device(n)
		for _, child := range n.Children {
			w.node(child)
		}
	}
	switch {
	case n.Kind == CPU:
		w.element("cpu", content, "numaid", fmt.Sprint(n.NUMA), "affinity", n.Affinity)
	case n.BusID == "":
		content()
	default:
		var class, rate string
		if n.Class != 0 {
			class = fmt.Sprintf("0x%06x", n.Class)
		}
		if n.LaneRate > 0 {
			rate = fmt.Sprintf("%.1f GT/s PCIe", n.LaneRate)
		}
		w.element("pci", content, "busid", n.BusID, "class", class, "link_speed", rate, "link_width", n.Lanes)
	}
}

func (w *writer) device(n *Node) {
	const hiddenSwitch = "fffffff:ffff:ff" // NCCL's name for one that has no bus id
	if n.Kind == GPU {
		w.element("gpu", func() {
			for _, link := range n.NVLinks {
				class := gpuClass
				if link.Switch {
					class = switchClass
				}
				w.element("nvlink", nil, "target", cmp.Or(link.Target, hiddenSwitch), "count", fmt.Sprint(link.Count),
					"tclass", fmt.Sprintf("0x%06x", class))
			}
		}, "sm", n.SM, "uuid", n.UUID)
	} else if n.Kind == NIC {
		w.element("nic", func() {
			for _, port := range n.Ports {
				w.element("net", nil, "name", port.Name, "speed", int(port.Speed*8/1e6), "gdr", oneIf(port.RDMA))
			}
		})
	}
}

// DOT is the machine as a graph for Graphviz.
func (m *Machine) DOT() string {
	var text strings.Builder
	text.WriteString("graph machine {\n")
	ids, names := map[*Node]int{}, map[*Node]string{}
	for _, d := range m.Devices(GPU, NIC) {
		names[d.Node] = d.Name
	}
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "&", "&amp;", "\n", `\n`)
	for i, n := range m.Nodes() {
		lines := []string{names[n], n.BusID}
		ids[n] = i
		if n.Kind == CPU {
			lines[0] = fmt.Sprint("CPU", n.NUMA)
		}
		for _, port := range n.Ports {
			lines = append(lines, port.Name)
		}
		shape := cmp.Or(map[Kind]string{CPU: "box3d", GPU: "box", Bridge: "trapezium"}[n.Kind], "ellipse")
		fmt.Fprintf(&text, "  n%d [label=\"%s\", shape=%s];\n", i, escape.Replace(strings.TrimSpace(strings.Join(lines, "\n"))), shape)
		if n.Parent != nil {
			fmt.Fprintf(&text, "  n%d -- n%d;\n", ids[n.Parent], i)
		}
	}
	gpus := m.Devices(GPU)
	for i, a := range gpus {
		edge := func(to string, links int) {
			if links > 0 {
				fmt.Fprintf(&text, "  n%d -- %s [label=\"NV%d\", color=darkgreen];\n", ids[a.Node], to, links)
			}
		}
		edge("NVSwitch", a.switchLinks())
		for _, b := range gpus[:i] {
			edge(fmt.Sprint("n", ids[b.Node]), directLinks(a.Node, b.Node))
		}
	}
	return text.String() + "}\n"
}
