package inspect

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/topo"
	"goccl/internal/clock"
)

// Topology describes a file in the format of NCCL_TOPO_FILE or, with no file, this machine. XML is for one machine, and
// has the first of a file's hosts.
func Topology(out io.Writer, file string, format Format) error {
	hosts, err := hostsOf(file)
	if err != nil {
		return err
	}
	var text strings.Builder
	switch format {
	case DOT:
		for _, host := range hosts {
			text.WriteString(host.DOT())
		}
	case XML:
		text.WriteString(hosts[0].XML())
	case JSON:
		return writeJSON(out, documentOf(hosts))
	case Text:
		writeHosts(&text, hosts)
	}
	_, err = io.WriteString(out, text.String())
	return errors.WithStack(err)
}

func hostsOf(file string) ([]*topo.Machine, error) {
	if file != "" {
		return topo.ReadHosts(file)
	}
	settings, err := config.Load()
	if err != nil {
		return nil, err
	}
	devices, _ := cuda.Devices() // a machine need not have a driver
	self, _ := os.Executable()
	m, err := topo.Discover(settings.TopologyFile, topo.Merge(askNVML(filepath.Join(filepath.Dir(self), "goccl-nvml")), devices))
	return []*topo.Machine{m}, err
}

func documentOf(hosts []*topo.Machine) map[string]any {
	document := map[string]any{"schema": schema, "devices": rowsOf(hosts[0])}
	if len(hosts) > 1 {
		var all []map[string]any
		for _, host := range hosts {
			all = append(all, map[string]any{"host_hash": host.HostHash, "devices": rowsOf(host)})
		}
		document["hosts"] = all
	}
	return document
}

func writeHosts(out io.Writer, hosts []*topo.Machine) {
	for i, host := range hosts {
		if i > 0 {
			fmt.Fprintln(out)
		}
		if len(hosts) > 1 {
			fmt.Fprintf(out, "Host %d of %d, with host_hash %s\n\n", i+1, len(hosts), host.HostHash)
		}
		writeMatrix(out, rowsOf(host))
	}
}

// askNVML runs the helper program goccl-nvml. It returns no GPUs if that is missing, fails or hangs, as NVML does on a GPU
// that has fallen off its bus.
func askNVML(helper string) (gpus []topo.GPUInfo) {
	ctx, cancel := clock.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	command := exec.CommandContext(ctx, helper)
	command.Env = append(os.Environ(), "LD_BIND_NOW=")
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} // a helper that hangs must not outlive an interrupted command
	if text, err := command.Output(); err != nil || json.Unmarshal(text, &gpus) != nil {
		return nil
	}
	return gpus
}

type row struct {
	Name    string            `json:"name"`
	Kind    string            `json:"kind"`
	BusID   string            `json:"bus_id,omitempty"`
	NUMA    int               `json:"numa"`
	UUID    string            `json:"uuid,omitempty"`
	Model   string            `json:"model,omitempty"`
	CUDA    []int             `json:"cuda_devices,omitempty"`
	Ports   []string          `json:"ports,omitempty"`
	Nearest string            `json:"nearest_adapter,omitempty"`
	Absent  bool              `json:"absent,omitempty"`
	Paths   map[string]string `json:"paths"`
}

func rowsOf(m *topo.Machine) []row {
	devices, adapters, rows := m.Devices(topo.GPU, topo.NIC, topo.Unknown), m.Devices(topo.NIC), []row{}
	nearest := topo.NearestAdapters(m.Devices(topo.GPU), adapters)
	for i, d := range devices {
		r := row{Name: d.Name, Kind: cmp.Or(map[topo.Kind]string{topo.GPU: "gpu", topo.NIC: "nic"}[d.Kind], "unknown"),
			BusID: d.BusID, NUMA: d.CPU().NUMA, UUID: d.UUID, Model: d.Model, CUDA: d.Ordinals, Absent: d.Absent,
			Paths: map[string]string{}}
		if d.Kind == topo.GPU && nearest[i] >= 0 {
			r.Nearest = adapters[nearest[i]].Name
		}
		for _, port := range d.Ports {
			r.Ports = append(r.Ports, port.Name)
		}
		for _, other := range devices {
			r.Paths[other.Name] = topo.Between(d.Node, other.Node).String()
		}
		rows = append(rows, r)
	}
	return rows
}

func writeMatrix(out io.Writer, rows []row) {
	if len(rows) == 0 {
		fmt.Fprintln(out, "There is no GPU and no network adapter.")
		return
	}
	matrix, details := [][]string{{""}}, [][]string{}
	for _, r := range rows {
		cells := []string{r.Name}
		for _, other := range rows {
			cells = append(cells, r.Paths[other.Name])
		}
		matrix[0] = append(matrix[0], r.Name)
		matrix = append(matrix, append(cells, fmt.Sprint(r.NUMA), r.Nearest))
		notes := append([]string{r.Model, r.UUID}, r.Ports...)
		for _, ordinal := range r.CUDA {
			notes = append(notes, fmt.Sprint("cuda:", ordinal))
		}
		if r.Absent {
			notes = append(notes, "(only in NCCL_TOPO_FILE)")
		}
		if r.Name != r.BusID {
			details = append(details, []string{r.Name + ":", r.BusID, strings.TrimSpace(strings.Join(notes, " "))})
		}
	}
	matrix[0] = append(matrix[0], "NUMA", "Adapter")
	writeTable(out, "", matrix)
	fmt.Fprintln(out)
	writeTable(out, "  ", details)
	fmt.Fprint(out, "\nX itself; NV# that many NVLinks; PIX one bridge; PXB a bridge further up; PHB one CPU; SYS between CPUs.\n")
}
