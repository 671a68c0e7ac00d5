package server

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"goccl/core/internal/collnet"
	"goccl/core/internal/control"
	"goccl/internal/relay"
)

var (
	waitingJobs  = prometheus.NewDesc("goccl_waiting_jobs", "Jobs whose ranks are at the rendezvous.", nil, nil)
	waitingRanks = prometheus.NewDesc("goccl_waiting_ranks", "Ranks that wait for the rest of their job.", nil, nil)
	endedJobs    = prometheus.NewDesc("goccl_jobs_total", "Jobs whose rendezvous has ended.", []string{"outcome"}, nil)
	relayedPairs = prometheus.NewDesc("goccl_relayed_connections", "Connections between ranks that this server relays.", nil, nil)
	relayedBytes = prometheus.NewDesc("goccl_relayed_bytes_total", "Bytes that this server has relayed.", nil, nil)
	reducedComms = prometheus.NewDesc("goccl_reducing_communicators", "Communicators for which this server does sums.", nil, nil)
	reducedBytes = prometheus.NewDesc("goccl_reduced_bytes_total", "Bytes of input that this server has summed.", nil, nil)
)

type collector struct {
	*control.Server
	pairs   *relay.Switch
	reducer *collnet.Server
}

func (c collector) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, out) }

func (c collector) Collect(out chan<- prometheus.Metric) {
	t := c.Stats()
	comms, summed := c.reducer.Stats()
	out <- prometheus.MustNewConstMetric(reducedComms, prometheus.GaugeValue, float64(comms))
	out <- prometheus.MustNewConstMetric(reducedBytes, prometheus.CounterValue, float64(summed))
	pairs, bytes := c.pairs.Stats()
	out <- prometheus.MustNewConstMetric(relayedPairs, prometheus.GaugeValue, float64(pairs))
	out <- prometheus.MustNewConstMetric(relayedBytes, prometheus.CounterValue, float64(bytes))
	out <- prometheus.MustNewConstMetric(waitingJobs, prometheus.GaugeValue, float64(t.WaitingJobs))
	out <- prometheus.MustNewConstMetric(waitingRanks, prometheus.GaugeValue, float64(t.WaitingRanks))
	for outcome, count := range map[string]uint64{"formed": t.Formed, "failed": t.Failed, "abandoned": t.Abandoned} {
		out <- prometheus.MustNewConstMetric(endedJobs, prometheus.CounterValue, float64(count), outcome)
	}
}

func metrics(s *control.Server, pairs *relay.Switch, reducer *collnet.Server) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{s, pairs, reducer}, &jobCollector{server: s}, collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	pages := http.NewServeMux()
	pages.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return pages
}
