package server

import (
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"goccl/core/internal/control"
	"goccl/core/internal/status"
)

// linkMetric is one figure of each link. The page is open to all, so its labels are numbers and random ids, and never names.
type linkMetric struct {
	*prometheus.Desc
	kind prometheus.ValueType
	of   func(status.Link) float64
}

func linkDesc(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("goccl_link_"+name, help, []string{"communicator", "from", "to"}, nil)
}

var linkMetrics = []linkMetric{
	{linkDesc("sent_bytes_total", "Bytes that a rank has sent to another."), prometheus.CounterValue,
		func(l status.Link) float64 { return float64(l.Bytes) }},
	{linkDesc("saved_bytes_total", "Bytes that compression has kept off a link."), prometheus.CounterValue,
		func(l status.Link) float64 { return float64(l.Saved) }},
	{linkDesc("bytes_per_second", "A link's recent throughput while it was busy, or 0."), prometheus.GaugeValue,
		func(l status.Link) float64 { return l.Speed }},
	{linkDesc("round_trip_seconds", "A link's shortest round trip."), prometheus.GaugeValue,
		func(l status.Link) float64 { return l.RoundTrip }},
	{linkDesc("reconnections_total", "How often a link has connected again."), prometheus.CounterValue,
		func(l status.Link) float64 { return float64(l.Reconnections) }},
	{linkDesc("relayed", "1 if a link goes through this server."), prometheus.GaugeValue,
		func(l status.Link) float64 { return map[bool]float64{true: 1}[l.Relayed] }},
}

// surveyEvery keeps strangers from loading the running jobs with questions.
const surveyEvery = 5 * time.Second

// jobCollector asks the running jobs about their links and their workers.
type jobCollector struct {
	server *control.Server

	mu      sync.Mutex
	askedAt time.Time
	comms   []status.Comm
}

func (c *jobCollector) Describe(out chan<- *prometheus.Desc) {
	for _, m := range linkMetrics {
		out <- m.Desc
	}
	for _, m := range elasticMetrics {
		out <- m.Desc
	}
}

func (c *jobCollector) Collect(out chan<- prometheus.Metric) {
	comms := c.survey()
	collectElastic(comms, out)
	for _, comm := range comms {
		for _, l := range status.LinksOf(comm.Ranks) {
			for _, m := range linkMetrics {
				if metric, err := prometheus.NewConstMetric(m.Desc, m.kind, m.of(l), comm.ID, strconv.Itoa(l.From), strconv.Itoa(l.To)); err == nil {
					out <- metric
				}
			}
		}
	}
}

func (c *jobCollector) survey() []status.Comm {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.askedAt) < surveyEvery {
		return c.comms
	}
	var parts []status.Comm
	for _, text := range c.server.Survey() {
		comms, _ := status.Decode(text) // A job that has just ended says nothing.
		parts = append(parts, comms...)
	}
	c.askedAt, c.comms = time.Now(), status.Merge(parts)
	return c.comms
}
