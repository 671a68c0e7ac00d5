package inspect

import (
	"fmt"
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
	if r.Channels, err = m.Route(hosts, rules); err != nil {
		return nil, errors.Wrap(err, file)
	}
	for _, adapter := range m.Devices(topo.NIC) {
		for _, c := range r.Channels {
			if c.In != nil && c.In.Adapter == adapter.Name {
				r.Speed += adapter.Speed()
			}
		}
	}
	return r, nil
}

func (r *Routes) String() string {
	var text strings.Builder
	rows := [][]string{{"channel", "ring"}}
	crossing := func(c *topo.Crossing) string {
		return c.Path + map[bool]string{true: ", GDR"}[c.GPUDirect]
	}
	for i, c := range r.Channels {
		way := c.Ring[0]
		for _, hop := range c.Hops {
			way += fmt.Sprintf(" (%s%s) %s", hop.Path, map[bool]string{false: ", host"}[hop.Peer], hop.To)
		}
		if c.In != nil {
			if c.Out.Relay != "" {
				way += " (PXN) " + c.Out.Relay
			}
			way = fmt.Sprintf("%s (%s) %s (%s) %s", c.In.Adapter, crossing(c.In), way, crossing(c.Out), c.Out.Adapter)
		}
		rows = append(rows, []string{fmt.Sprint(i), way})
	}
	writeTable(&text, "", rows)
	return text.String() + "\nA channel's tree is a chain of the same GPUs; their first ones form a double binary tree between hosts.\n" +
		"host: too far for NCCL_P2P_LEVEL. PXN: relayed over NVLink. GDR: NCCL_NET_GDR_LEVEL would allow GPUDirect RDMA.\n" +
		"Between hosts, the order of the rings and GDR are only a plan: data crosses through pinned host memory.\n"
}
