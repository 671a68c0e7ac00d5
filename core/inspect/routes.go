package inspect

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/topo"
)

// Routes is the plan for a job with a rank on each GPU of some equal hosts. It marshals to JSON, and prints as a table.
type Routes struct {
	GPUs     int            `json:"gpus_per_host"`
	Speed    float64        `json:"bytes_per_second"` // of the adapters in use together; 0 if the file does not say
	Channels []topo.Channel `json:"channels"`
	Obstacle string         `json:"obstacle,omitempty"` // names a pair of GPUs that would use host memory
}

// Route plans for hosts that a topology file describes, by NCCL_P2P_LEVEL and the other settings that bear on routes.
func Route(file string, hosts int) (*Routes, error) {
	settings, err := config.Load()
	if err != nil {
		return nil, err
	}
	m, err := topo.Read(file)
	if err != nil {
		return nil, err
	}
	rules := settings.Routing
	if settings.NoP2P {
		rules.PeerLevel = config.LOC
	}
	r := &Routes{GPUs: len(m.Devices(topo.GPU))}
	r.Channels, err = m.Route(hosts, rules)
	if err != nil {
		return nil, errors.Wrap(err, file)
	}
	r.Obstacle = obstacle(m.Devices(topo.GPU), rules.PeerLevel)
	for _, adapter := range m.Devices(topo.NIC) {
		if slices.ContainsFunc(r.Channels, func(c topo.Channel) bool { return c.Network != nil && c.Network.Adapter == adapter.Name }) {
			r.Speed += adapter.Speed()
		}
	}
	return r, nil
}

// obstacle says why some pair of these GPUs could not use peer memory, or returns "".
func obstacle(gpus topo.GPUs, allowed config.Level) string {
	for b := range gpus {
		for a := range b {
			if level := gpus.Level(a, b); level > allowed {
				return fmt.Sprintf("%s to %s is %v, and peer memory is allowed up to %v", gpus[a].Name, gpus[b].Name, level, allowed)
			}
		}
	}
	return ""
}

func (r *Routes) String() string {
	var text strings.Builder
	rows := [][]string{{"channel", "ring"}}
	note := func(text string, holds bool) string {
		if holds {
			return ", " + text
		}
		return ""
	}
	legend := "A channel's tree takes the GPUs in the same order.\n"
	for i, c := range r.Channels {
		path := c.Ring[0]
		for _, hop := range c.Hops {
			path += fmt.Sprintf(" (%s%s) %s", hop.Path, note("host", !hop.Peer), hop.To)
		}
		if n := c.Network; n != nil {
			path = fmt.Sprintf("%s (%s%s%s) %s", n.Adapter, n.Path, note("GDR", n.GPUDirect), note("PXN", n.PXN), path)
			legend = networkLegend
		}
		rows = append(rows, []string{fmt.Sprint(i), path})
	}
	writeTable(&text, "", rows)
	text.WriteString("\n" + legend + "host: too far for NCCL_P2P_LEVEL.\n")
	if r.Obstacle != "" {
		fmt.Fprintf(&text, "Some pairs of GPUs would use host memory: %s.\n", r.Obstacle)
	}
	return text.String()
}

const networkLegend = `The first GPUs of a channel form a ring, or a double binary tree, between hosts. Data crosses through pinned host memory.
PXN: an all-to-all is relayed to that GPU over NVLink. GDR: NCCL_NET_GDR_LEVEL would allow GPUDirect RDMA.
`
