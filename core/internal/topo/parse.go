package topo

import (
	"encoding/xml"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
)

// Limits on a file's contents. config.ReadText limits its size.
const maxDepth, maxElements, maxDevices = 32, 1 << 14, 1024

// ReadHosts parses a file in the format of NCCL_TOPO_FILE. It returns at least one host, and several for NCCL's dump of
// hosts that are joined by NVLink.
func ReadHosts(path string) ([]*Machine, error) {
	text, err := config.ReadText(path)
	if err != nil {
		return nil, fault.Wrap(fault.InvalidArgument, err, "cannot read the topology")
	}
	hosts, err := ParseHosts(text)
	if err != nil {
		return nil, fault.New(fault.InvalidArgument, "%s, %v", path, err)
	}
	return hosts, nil
}

// Read returns the first host of a file.
func Read(path string) (*Machine, error) { return firstHost(ReadHosts(path)) }

// Parse returns the first host of a file's text.
func Parse(text string) (*Machine, error) { return firstHost(ParseHosts(text)) }

func firstHost(hosts []*Machine, err error) (*Machine, error) {
	if err != nil {
		return nil, err
	}
	return hosts[0], nil
}

// NCCL allows "--" in a comment, which XML does not.
var comment = regexp.MustCompile(`(?s)<!--.*?-->`)

// ParseHosts is ReadHosts for a file's text. Its errors begin with the line.
func ParseHosts(text string) ([]*Machine, error) {
	text = comment.ReplaceAllStringFunc(text, func(c string) string { return strings.Repeat("\n", strings.Count(c, "\n")) })
	p := &parser{Decoder: xml.NewDecoder(strings.NewReader(strings.ToValidUTF8(text, "?"))), lines: map[busAddress]int{}}
	// The text has been decoded already, whatever encoding its declaration names.
	p.CharsetReader = func(_ string, decoded io.Reader) (io.Reader, error) { return decoded, nil }
	for p.problem == nil {
		p.line, _ = p.InputPos()
		token, err := p.Token()
		syntax := new(xml.SyntaxError)
		switch {
		case errors.Is(err, io.EOF) && p.machine != nil:
			for _, host := range p.hosts {
				host.classify()
			}
			return p.hosts, nil
		case errors.Is(err, io.EOF):
			p.refuse("there is no <system> element")
		case errors.As(err, &syntax):
			p.line = syntax.Line
			p.refuse("%s", syntax.Msg)
		case err != nil:
			p.refuse("%v", err)
		}
		switch t := token.(type) {
		case xml.StartElement:
			p.start(t)
		case xml.EndElement:
			p.end()
		}
	}
	return nil, p.problem
}

type parser struct {
	*xml.Decoder
	hosts             []*Machine
	machine           *Machine // the host of the latest <cpu>
	open              []element
	links             []NVLink           // of the open <gpu>
	lines             map[busAddress]int // where each was seen
	elements, devices int
	line              int
	attributes        map[string]string // of the element that is being read
	problem           error             // the first error
}

// busAddress identifies a device: a bus id is unique only within its host.
type busAddress struct {
	host  *Machine
	busID string
}

type element struct {
	name string // empty if it is ignored
	node *Node
}

// parents says where each element may stand. Others are ignored, with all that they hold.
var parents = map[string][]string{
	"cpu": {"system"}, "pci": {"cpu", "pci"}, "gpu": {"pci"}, "nic": {"cpu", "pci"}, "nvlink": {"gpu"}, "net": {"nic"},
}

func (p *parser) refuse(format string, args ...any) {
	if p.problem == nil {
		p.problem = errors.Errorf("line %d: %s", p.line, fmt.Sprintf(format, args...))
	}
}

func (p *parser) start(t xml.StartElement) {
	e := element{name: strings.ToLower(t.Name.Local)}
	p.attributes = map[string]string{}
	for _, a := range t.Attr {
		p.attributes[strings.ToLower(a.Name.Local)] = strings.TrimSpace(a.Value)
	}
	p.elements++
	switch {
	case len(p.open) == maxDepth:
		p.refuse("elements may nest at most %d deep", maxDepth)
	case p.elements > maxElements:
		p.refuse("a file may have at most %d elements", maxElements)
	case len(p.open) > 0:
		e = p.enter(e.name, p.open[len(p.open)-1])
	case e.name != "system" || p.machine != nil:
		p.refuse("found <%s>, but everything must be inside one <system>", e.name)
	case p.number("version", 1) != 1:
		p.refuse("this is version %s of the format, and only version 1 is known", p.attributes["version"])
	default:
		p.machine = new(Machine)
		p.hosts = []*Machine{p.machine}
	}
	p.open = append(p.open, e)
}

func (p *parser) end() {
	e := p.open[len(p.open)-1]
	p.open = p.open[:len(p.open)-1]
	if e.name == "gpu" {
		e.node.NVLinks = mergeLinks(e.node.NVLinks, p.links)
		p.links = nil
	}
}

// mergeLinks adds the links of a <gpu> to those of the earlier ones under its <pci>. A dump has a <gpu> for each rank or
// partition of a card, and each lists the card's own links, so a target that is known already gains none.
func mergeLinks(known, listed []NVLink) []NVLink {
	merged := known
	for _, link := range listed {
		if !slices.ContainsFunc(known, func(k NVLink) bool { return k.Target == link.Target }) {
			merged = append(merged, link)
		}
	}
	return merged
}

// selectHost makes the host of a <cpu> the current one. A <cpu> with no host_hash is on the same host as the one before it.
func (p *parser) selectHost(hash string) {
	known := slices.IndexFunc(p.hosts, func(m *Machine) bool { return m.HostHash == hash })
	switch {
	case hash == "":
	case known >= 0:
		p.machine = p.hosts[known]
	case p.machine.HostHash == "":
		p.machine.HostHash = hash
	default:
		p.machine = &Machine{HostHash: hash}
		p.hosts = append(p.hosts, p.machine)
	}
}

func (p *parser) enter(name string, parent element) element {
	n := parent.node
	if parents[name] == nil || parent.name == "" {
		return element{}
	}
	if !slices.Contains(parents[name], parent.name) {
		p.refuse("<%s> is inside <%s>, but belongs in <%s>", name, parent.name, strings.Join(parents[name], "> or <"))
		return element{}
	}
	switch name {
	case "cpu":
		p.selectHost(strings.ToLower(p.attributes["host_hash"]))
		unused := 0
		for _, cpu := range p.machine.CPUs {
			unused = max(unused, cpu.NUMA+1)
		}
		n = p.machine.cpu(p.number("numaid", unused))
		n.Affinity = p.attributes["affinity"]
	case "pci":
		n = n.addChild(p.pci())
	case "gpu":
		n.Kind, n.SM, n.UUID = GPU, p.number("sm", 0), p.attributes["uuid"]
	case "nvlink":
		p.nvlink()
	case "nic":
		if parent.name == "cpu" {
			n = n.addChild(new(Node))
		}
		n.Kind = NIC
	case "net":
		p.port(n)
	}
	if n != parent.node {
		p.devices++
		if p.devices > maxDevices {
			p.refuse("a file may have at most %d CPUs, bridges and devices", maxDevices)
		}
	}
	return element{name, n}
}

func (p *parser) number(attribute string, fallback int) int {
	text := p.attributes[attribute]
	if text == "" {
		return fallback
	}
	value, err := strconv.ParseInt(text, 10, 32)
	if err != nil {
		p.refuse("%s=%q is not a whole number", attribute, text)
	}
	return int(value)
}

func (p *parser) class(attribute string) uint32 {
	class, ok := parseClass(p.attributes[attribute])
	if !ok {
		p.refuse("%s=%q is not a PCI class, such as 0x030200", attribute, p.attributes[attribute])
	}
	return class
}

func (p *parser) pci() *Node {
	n := &Node{Class: p.class("class"), LaneRate: parseRate(p.attributes["link_speed"])}
	p.attributes["link_width"] = strings.TrimLeft(p.attributes["link_width"], "xX")
	n.Kind, n.Lanes = kindOf(n.Class), p.number("link_width", 0)
	n.BusID = BusID(p.attributes["busid"])
	if n.BusID == "" {
		p.refuse("busid=%q is not a bus id, such as 0000:3b:00.0", p.attributes["busid"])
	} else if first := p.lines[busAddress{p.machine, n.BusID}]; first != 0 {
		p.refuse("bus id %s is on line %d too", n.BusID, first)
	}
	p.lines[busAddress{p.machine, n.BusID}] = p.line
	return n
}

// port counts an interface once, however often a dump lists it.
func (p *parser) port(adapter *Node) {
	const megabit = 1e6 / 8
	port := Port{p.attributes["name"], float64(max(p.number("speed", 0), 0)) * megabit, p.number("gdr", 0) > 0}
	if port.Name == "" || !slices.Contains(adapter.Ports, port) {
		adapter.Ports = append(adapter.Ports, port)
	}
}

func (p *parser) nvlink() {
	const most = 255
	class := p.class("tclass")
	link := NVLink{Target: BusID(p.attributes["target"]), Count: p.number("count", 1), Switch: class == switchClass}
	switch {
	case link.Count < 0 || link.Count > most || len(p.links) == most:
		p.refuse("a GPU may have at most %d <nvlink> elements, each with a count from 0 to %[1]d", most)
	case link.Target == "" && !link.Switch:
		p.refuse("target=%q is not a bus id, such as 0000:3b:00.0", p.attributes["target"])
	case class != powerClass:
		p.links = append(p.links, link)
	}
}

// classify finds the bridges, and the links that lead to a switch. It needs all of the host's devices.
func (m *Machine) classify() {
	switches := map[string]bool{}
	nodes := m.Nodes()
	for _, n := range nodes {
		switches[n.BusID] = n.Kind == NVSwitch
		if n.Kind == Unknown && len(n.Children) > 0 {
			n.Kind = Bridge
		}
	}
	for _, n := range nodes {
		for i, link := range n.NVLinks {
			n.NVLinks[i].Switch = link.Switch || switches[link.Target]
		}
	}
}

var busID = regexp.MustCompile(`^(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-9a-f])$`)

// BusID writes a bus id as sysfs does, whether it comes from there, NVML or lspci. It is empty for other text.
func BusID(text string) string {
	match := busID.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if match == nil {
		return ""
	}
	var parts [4]uint64
	for i := range parts {
		parts[i], _ = strconv.ParseUint(match[i+1], 16, 32)
	}
	return fmt.Sprintf("%04x:%02x:%02x.%x", parts[0], parts[1], parts[2], parts[3])
}

// parseClass takes two, four or six hexadecimal digits.
func parseClass(text string) (class uint32, ok bool) {
	digits := strings.TrimPrefix(strings.ToLower(text), "0x")
	if len(digits)%2 == 1 {
		digits = "0" + digits
	}
	value, err := strconv.ParseUint((digits + "000000")[:max(len(digits), 6)], 16, 24)
	return uint32(value), err == nil
}

// parseRate reads "16.0 GT/s PCIe". The kernel also writes "Unknown".
func parseRate(text string) float64 {
	number, _, _ := strings.Cut(strings.ToUpper(text), "GT")
	if rate, _ := strconv.ParseFloat(strings.TrimSpace(number), 64); rate > 0 && rate < 1e4 {
		return rate
	}
	return 0
}
