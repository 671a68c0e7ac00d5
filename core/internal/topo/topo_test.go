package topo

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"unicode/utf16"

	"goccl/core/internal/config"
)

func parse(t *testing.T, text string) *Machine {
	t.Helper()
	m, err := Parse(text)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func matrix(m *Machine) string {
	var text strings.Builder
	devices := m.Devices(GPU, NIC, Unknown)
	for _, a := range devices {
		text.WriteString("\n" + a.Name + ":")
		for _, b := range devices {
			text.WriteString(" " + Between(a.Node, b.Node).String())
		}
	}
	return text.String()
}

func wantEqual[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
}

func fixture(t *testing.T) string {
	text, err := os.ReadFile("testdata/mixed.xml")
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

const mixed = `
GPU0: X PIX PXB NV2 PIX PHB SYS
GPU1: PIX X NV5 SYS PIX PHB SYS
GPU2: PXB NV5 X SYS PXB PHB SYS
GPU3: NV2 SYS SYS X SYS SYS PHB
NIC0: PIX PIX PXB SYS X PHB SYS
NIC1: PHB PHB PHB SYS PHB X SYS
0000:90:00.0: SYS SYS SYS PHB SYS SYS X`

func TestEveryKindOfCell(t *testing.T) {
	m := parse(t, fixture(t))
	wantEqual(t, matrix(m), mixed)
	wantEqual(t, NearestAdapters(m.Devices(GPU), m.Devices(NIC)), []int{0, 0, 0, 0})
	wantEqual(t, parse(t, m.XML()), m)
}

func TestAFileAsPeopleSaveIt(t *testing.T) {
	text := fixture(t)
	wide := []byte{0xff, 0xfe}
	for _, code := range utf16.Encode([]rune(`<?xml version="1.0" encoding="UTF-16"?>` + text)) {
		wide = append(wide, byte(code), byte(code>>8))
	}
	for name, variant := range map[string]string{
		"CRLF and a mark": "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"), "UTF-16": string(wide),
		"capitals": strings.ToUpper(text), "single quotes": strings.ReplaceAll(text, `"`, "'"),
		"spaces": strings.ReplaceAll(text, `="`, ` = " `), "NVML's bus ids": strings.ReplaceAll(text, `"0000:`, `"00000000:`),
		"lspci's": strings.ReplaceAll(text, `"0000:`, `"`), "a ruler": "<!-- ---- caf\xe9 ---- -->" + text,
	} {
		path := filepath.Join(t.TempDir(), "topo.xml")
		if err := os.WriteFile(path, []byte(variant), 0o600); err != nil {
			t.Fatal(err)
		}
		if m, err := Read(path); err != nil || matrix(m) != mixed {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestABrokenFileGetsItsLineAndCause(t *testing.T) {
	inCPU := func(text string) string { return "<system><!--\n--><cpu>\n" + text + "\n</cpu></system>" }
	for text, want := range map[string]string{
		"":                                      "line 1: there is no <system>",
		"\n<graphs/>":                           "line 2: found <graphs>",
		`<system version="2"/>`:                 "line 1: this is version 2",
		"<system>\n<cpu>":                       "line 2: unexpected EOF",
		inCPU(`<pci busid="1:0.0">`):            "line 4: element <pci> closed by </cpu>",
		inCPU(`<pci/>`):                         `line 3: busid="" is not a bus id`,
		inCPU(`<pci busid="1:0.0" class="g"/>`): `line 3: class="g" is not a PCI class`,
		inCPU(`<gpu/>`):                         "line 3: <gpu> is inside <cpu>, but belongs in <pci>",
		inCPU("<pci busid='1:0.0'/>\n<pci busid='0000:01:00.0'/>"):                        "line 4: bus id 0000:01:00.0 is on line 3 too",
		inCPU(`<pci busid="1:0.0"><gpu><nvlink target="2:0.0" count="two"/></gpu></pci>`): `line 3: count="two" is not a whole`,
		inCPU(strings.Repeat("<a>", 1e5)):                                                 "at most 32 deep",
		inCPU(strings.Repeat("<a/>", 1e5)):                                                "at most 16384 elements",
		inCPU(strings.Repeat("<nic/>", 2000)):                                             "at most 1024 CPUs",
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := Read("/dev/zero"); err == nil || !strings.Contains(err.Error(), "1 MiB") {
		t.Error(err)
	}
}

func TestVendorsFiles(t *testing.T) {
	for name, want := range map[string]struct {
		firstRow string
		nearest  []int
	}{
		"aws-p4d":    {"X PIX PHB PHB SYS SYS SYS SYS PIX PHB SYS SYS", []int{0, 0, 1, 1, 2, 2, 3, 3}},
		"azure-ndv2": {"X PHB PHB PHB SYS SYS SYS SYS PHB", make([]int, 8)},
		"azure-ndv4": {"X PIX SYS SYS SYS SYS SYS SYS PIX PIX SYS SYS SYS SYS SYS SYS", []int{0, 1, 2, 3, 4, 5, 6, 7}},
		"azure-ndv5": {"X PHB PHB PHB SYS SYS SYS SYS PIX PHB PHB PHB SYS SYS SYS SYS", []int{0, 1, 2, 3, 4, 5, 6, 7}},
	} {
		text, err := os.ReadFile("../../../../shared/topologies/" + name + ".xml")
		if err != nil {
			t.Skip(err)
		}
		m := parse(t, string(text))
		wantEqual(t, strings.Split(matrix(m), "\n")[1], "GPU0: "+want.firstRow)
		wantEqual(t, NearestAdapters(m.Devices(GPU), m.Devices(NIC)), want.nearest)
	}
}

// fakeSysfs has two GPUs and an adapter on one switch, a GPU on another CPU, and Ethernet that RDMA makes irrelevant.
func fakeSysfs(t *testing.T) string {
	root := t.TempDir()
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	write := func(path, text string) {
		must(os.MkdirAll(filepath.Dir(filepath.Join(root, path)), 0o700))
		must(os.WriteFile(filepath.Join(root, path), []byte(text+"\n"), 0o600))
	}
	link := func(path, to string) {
		must(os.MkdirAll(filepath.Dir(filepath.Join(root, path)), 0o700))
		must(os.Symlink(filepath.Join(root, to), filepath.Join(root, path)))
	}
	const upper = "devices/pci0000:00/0000:00:01.0/0000:01:00.0"
	const adapter, far = upper + "/0000:02:02.0/0000:05:00.0", "devices/pci0000:80/0000:80:01.0/0000:81:00.0"
	for path, class := range map[string]string{
		upper: "0x060400", upper + "/0000:02:00.0/0000:03:00.0": "0x030200", upper + "/0000:02:01.0/0000:04:00.0": "0x030200",
		adapter: "0x020700", far: "0x030200", "devices/pci0000:00/0000:00:1f.6": "0x020000",
	} {
		write(path+"/class", class)
		write(path+"/numa_node", map[bool]string{false: "-1", true: "1"}[path == far])
		write(path+"/max_link_speed", "32.0 GT/s PCIe")
		write(path+"/max_link_width", "16")
		write(filepath.Dir(path)+"/max_link_speed", "16.0 GT/s PCIe")
		write(filepath.Dir(path)+"/max_link_width", "16")
		link("bus/pci/devices/"+filepath.Base(path), path)
	}
	write("devices/system/node/node1/cpumap", "ff00")
	write("class/infiniband/mlx5_0/ports/1/rate", "400 Gb/sec (4X NDR)")
	link("class/infiniband/mlx5_0/device", adapter)
	write("class/net/lo/speed", "")
	write("class/net/eno1/speed", "1000")
	link("class/net/eno1/device", "devices/pci0000:00/0000:00:1f.6")
	return root
}

var fakeGPUs = []GPUInfo{
	{UUID: "GPU-c", BusID: "0000:81:00.0"},
	{UUID: "GPU-a", BusID: "0000:03:00.0", NVLinks: []NVLink{{Target: "0000:81:00.0", Count: 4}}},
	{UUID: "GPU-b", BusID: "0000:04:00.0"},
}

func TestProbing(t *testing.T) {
	root := fakeSysfs(t)
	m := Probe(root, fakeGPUs)
	wantEqual(t, matrix(m), "\nGPU0: X PIX NV4 PIX\nGPU1: PIX X SYS PIX\nGPU2: NV4 SYS X SYS\nNIC0: PIX PIX SYS X")
	wantEqual(t, m.Devices(NIC)[0].Ports, []Port{{"mlx5_0", 50e9, true}})
	last := m.Devices(GPU)[2]
	wantEqual(t, fmt.Sprint(last.UUID, " ", last.LaneRate, " ", last.CPU().Affinity), "GPU-c 16 ff00")

	if err := os.RemoveAll(root + "/class/infiniband"); err != nil {
		t.Fatal(err)
	}
	m = Probe(root, fakeGPUs[:1]) // as in a container
	wantEqual(t, matrix(m), "\nGPU0: X SYS\nNIC0: SYS X")
	wantEqual(t, m.Devices(NIC)[0].Ports, []Port{{"eno1", 125e6, false}})
	wantEqual(t, matrix(Probe(root+"/none", fakeGPUs[1:])), "\nGPU0: X PHB\nGPU1: PHB X")
}

func TestAFileIsLaidOverWhatIsFound(t *testing.T) {
	m := parse(t, `<system><cpu numaid="1"><pci busid="ffff:ff:01.0">
		<pci busid="0000:81:00.0"/><pci busid="0000:05:00.0"/><pci busid="0000:01:01.0" class="0x0207"/></pci></cpu></system>`)
	m.Overlay(Probe(fakeSysfs(t), fakeGPUs))
	wantEqual(t, matrix(m), `
GPU0: X PIX NV4 SYS SYS
GPU1: PIX X SYS SYS SYS
GPU2: NV4 SYS X PIX PIX
NIC0: SYS SYS PIX X PIX
NIC1: SYS SYS PIX PIX X`)
	wantEqual(t, m.Devices(GPU)[2].UUID, "GPU-c")
	wantEqual(t, NearestAdapters(m.Devices(GPU), m.Devices(NIC)), []int{1, 1, 1}) // NIC0 is only in the file
}

// box has two CPUs, and eight GPUs in pairs that share a switch with an adapter.
func box(t *testing.T, links func(gpu int) string) *Machine {
	text := "<system>"
	for pair := range 4 {
		text += fmt.Sprintf(`<cpu numaid="%d"><pci busid="f%d:0.0"><pci busid="e%[2]d:0.0" class="0x0207"/>`, pair/2, pair)
		for gpu := 2 * pair; gpu < 2*pair+2; gpu++ {
			text += fmt.Sprintf(`<pci busid="%d:0.0"><gpu>%s</gpu></pci>`, gpu, links(gpu))
		}
		text += "</pci></cpu>"
	}
	return parse(t, text+"</system>")
}

func switched(int) string { return strings.Repeat(`<nvlink tclass="0x068000" count="3"/>`, 6) }

func unlinked(int) string { return "" }

// cubeMesh is a DGX-1 with V100s: six links a GPU.
func cubeMesh(gpu int) (text string) {
	for _, peer := range []string{"123344", "022355", "011336", "001227", "005677", "114667", "245577", "344566"}[gpu] {
		text += fmt.Sprintf(`<nvlink target="%c:0.0"/>`, peer)
	}
	return text
}

var usual = config.Routing{PeerLevel: config.PXB, DirectLevel: config.PXB}

func route(t *testing.T, m *Machine, hosts int, rules config.Routing) []Channel {
	t.Helper()
	channels, err := m.Route(hosts, rules)
	if err != nil {
		t.Fatal(err)
	}
	return channels
}

func hops(c Channel) (text string) {
	for _, hop := range c.Hops {
		text += hop.Path + map[bool]string{true: " ", false: "(host) "}[hop.Peer]
	}
	return strings.TrimSpace(text)
}

func TestRingsFillTheNVLinksAndNoMore(t *testing.T) {
	for want, links := range map[int]func(int) string{18: switched, 6: cubeMesh} {
		m := box(t, links)
		channels, used := route(t, m, 1, usual), map[Hop]int{}
		wantEqual(t, len(channels), want)
		for _, c := range channels {
			senders := map[string]bool{}
			for _, hop := range c.Hops {
				var capacity int
				_, _ = fmt.Sscanf(hop.Path, "NV%d", &capacity)
				used[hop]++
				if used[hop] > capacity {
					t.Errorf("%+v carries %d rings", hop, used[hop])
				}
				senders[hop.From] = true
			}
			wantEqual(t, len(senders), 8)
		}
	}
}

func TestPeerLevels(t *testing.T) {
	pcie := box(t, unlinked)
	wantEqual(t, hops(route(t, pcie, 1, usual)[0]), "PIX PHB(host) PIX SYS(host) PIX PHB(host) PIX SYS(host)")
	wantEqual(t, hops(route(t, pcie, 1, config.Routing{PeerLevel: config.PHB})[0]), "PIX PHB PIX SYS(host) PIX PHB PIX SYS(host)")
	off := route(t, box(t, switched), 1, config.Routing{PeerLevel: config.LOC})
	wantEqual(t, []int{len(off), strings.Count(hops(off[0]), "(host)")}, []int{1, 8})
}

func TestEachGPUHasARailFromItsNearestAdapter(t *testing.T) {
	channels := route(t, box(t, switched), 2, usual)
	wantEqual(t, len(channels), 8)
	wantEqual(t, channels[2].Ring, strings.Fields("GPU2 GPU3 GPU4 GPU5 GPU6 GPU7 GPU0 GPU1"))
	wantEqual(t, *channels[2].Network, Crossing{"NIC1", "PIX", true, true})

	strict := config.Routing{PeerLevel: config.PXB, DirectLevel: config.LOC, NoPXN: true}
	wantEqual(t, *route(t, box(t, switched), 2, strict)[2].Network, Crossing{"NIC1", "PIX", false, false})
	wantEqual(t, *route(t, box(t, unlinked), 2, usual)[7].Network, Crossing{"NIC3", "PIX", true, false})
	for i, c := range route(t, box(t, cubeMesh), 2, usual) {
		wantEqual(t, fmt.Sprint(c.Ring[0], strings.Count(hops(c), "NV"), c.Network.PXN), fmt.Sprintf("GPU%d7 false", i))
	}
}

func TestAChannelFollowsNVLinksThatMakeNoRing(t *testing.T) {
	m := parse(t, `<system><cpu numaid="1">
		<pci busid="1:0.0"><gpu><nvlink target="2:0.0"/><nvlink target="4:0.0"/></gpu></pci>
		<pci busid="a:0.0"><pci busid="2:0.0"><gpu/></pci><pci busid="b:0.0" class="0x02"/></pci></cpu>
		<cpu><pci busid="3:0.0"><gpu/></pci><pci busid="4:0.0"><gpu><nvlink target="3:0.0"/></gpu></pci></cpu></system>`)
	c := route(t, m, 2, usual)[1]
	wantEqual(t, fmt.Sprint(c.Ring, hops(c), c.Network.Path), "[GPU1 GPU0 GPU3 GPU2]NV1 NV1 NV1PIX")
}

func FuzzParse(f *testing.F) {
	text, _ := os.ReadFile("testdata/mixed.xml")
	f.Add(string(text))
	f.Fuzz(func(t *testing.T, text string) {
		if m, err := Parse(text); err == nil {
			_, _ = m.Route(2, usual)
			wantEqual(t, matrix(parse(t, m.XML())), matrix(m))
		}
	})
}

func TestPortsNearAGPU(t *testing.T) {
	nic := func(i int) string {
		return fmt.Sprintf(`<pci busid="0000:a%d:00.0" class="0x020700"><nic><net name="mlx5_%d"/></nic></pci>`, i, i)
	}
	gpu := func(i int) string { return fmt.Sprintf(`<pci busid="0000:b%d:00.0" class="0x030200"/>`, i) }
	m := parse(t, `<system><cpu numaid="0">`+nic(0)+`</cpu><cpu numaid="1">`+nic(1)+
		`<pci busid="0000:10:00.0" class="0x060400">`+gpu(0)+gpu(1)+nic(2)+nic(3)+`</pci></cpu></system>`)
	wantEqual(t, m.PortsNear("0000:B0:00.0"), []string{"mlx5_2", "mlx5_3", "mlx5_1", "mlx5_0"})
	wantEqual(t, m.PortsNear("0000:B1:00.0"), []string{"mlx5_3", "mlx5_2", "mlx5_1", "mlx5_0"})
	wantEqual(t, m.PortsNear("0000:B2:00.0"), nil)
}
