package server

import (
	"github.com/prometheus/client_golang/prometheus"

	"goccl/core/internal/status"
)

// elasticMetric is one figure of each elastic job.
type elasticMetric struct {
	*prometheus.Desc
	kind prometheus.ValueType
	of   func(*status.Elastic) float64
}

func elasticDesc(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("goccl_elastic_"+name, help, []string{"id"}, nil)
}

var elasticMetrics = []elasticMetric{
	{elasticDesc("workers", "The workers of an elastic job."), prometheus.GaugeValue,
		func(e *status.Elastic) float64 { return float64(len(e.Workers)) }},
	{elasticDesc("step", "How many steps it has committed."), prometheus.GaugeValue,
		func(e *status.Elastic) float64 { return float64(e.Step) }},
	{elasticDesc("changes_total", "How often a worker has joined, has left or was lost."), prometheus.CounterValue,
		func(e *status.Elastic) float64 { return float64(e.ChangeCount) }},
	{elasticDesc("useful_time_ratio", "The share of its time that has gone into committed steps."), prometheus.GaugeValue,
		(*status.Elastic).UsefulShare},
}

// collectElastic shows each job once, although it has two communicators for a moment as it changes.
func collectElastic(comms []status.Comm, out chan<- prometheus.Metric) {
	shown := map[string]bool{}
	for _, comm := range comms {
		if comm.Elastic == nil || shown[comm.Job] {
			continue
		}
		shown[comm.Job] = true
		for _, m := range elasticMetrics {
			if metric, err := prometheus.NewConstMetric(m.Desc, m.kind, m.of(comm.Elastic), comm.Job); err == nil {
				out <- metric
			}
		}
	}
}
