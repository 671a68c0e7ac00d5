package bench

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// schemaVersion changes when a field of the JSON is removed or changes its meaning.
const schemaVersion = 1

type document struct {
	Schema   int    `json:"schema"`
	API      string `json:"api"`
	Device   string `json:"device"`
	Work     bool   `json:"work"`
	Hosts    int    `json:"hosts"`
	Reducers int    `json:"reducers,omitempty"`
	Data     string `json:"data,omitempty"`
	Bits     int    `json:"bits,omitempty"`
	networkFields
	CPU             string        `json:"cpu"`
	CPUs            int           `json:"cpus"`
	GPU             string        `json:"gpu,omitempty"`
	GPUs            int           `json:"gpus,omitempty"`
	Implementations []description `json:"contenders"`
	Rows            []row         `json:"rows"`
}

type description struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	Library string `json:"library"`
}

type row struct {
	Op          string   `json:"op"`
	Type        string   `json:"type"`
	Ranks       int      `json:"ranks"`
	Bytes       int64    `json:"bytes"`
	InPlace     bool     `json:"in_place"`
	Bound       bool     `json:"bound"`
	Results     []result `json:"results"` // goccl's is first
	FastestPeer string   `json:"fastest_peer,omitempty"`
	Speedup     float64  `json:"speedup,omitempty"`
}

type result struct {
	Name   string    `json:"name"`
	Type   string    `json:"type"`
	Time   float64   `json:"time_us"`
	AlgBW  float64   `json:"algbw_gbps"`
	BusBW  float64   `json:"busbw_gbps"`
	Rounds []float64 `json:"rounds_us"`
	Sent   float64   `json:"wire_bytes,omitempty"`
}

func newRow(p problem, timings []*timing) row {
	r := row{Op: p.op.name, Type: p.element.name, Ranks: p.ranks, Bytes: p.size(), InPlace: p.inPlace}
	for i, t := range timings {
		one := result{Name: t.instance.name, Type: t.problem.element.name, Sent: t.sent}
		for _, seconds := range t.rounds {
			one.Rounds = append(one.Rounds, seconds*1e6)
		}
		one.Time = median(one.Rounds)
		one.AlgBW = float64(p.size()) / one.Time / 1e3
		one.BusBW = one.AlgBW * p.op.bus(float64(p.ranks))
		r.Results = append(r.Results, one)
		if ratio := one.Time / r.Results[0].Time; i == 1 || i > 1 && ratio < r.Speedup {
			r.FastestPeer, r.Speedup = one.Name, ratio
		}
	}
	return r
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// A report prints each row as it comes, or one JSON document at the end.
type report struct {
	document
	sweep *sweep
	out   io.Writer
	title string // of the table being printed
}

func newReport(s *sweep, out io.Writer) *report {
	r := &report{sweep: s, out: out, document: document{Schema: schemaVersion, API: s.API, Device: s.Device,
		Work: s.Work, Hosts: s.Hosts, networkFields: s.networkFields(), CPU: cpuModel(), CPUs: runtime.NumCPU()}}
	r.Reducers, r.Bits = s.Reducers, s.Bits
	if s.data != nil {
		r.Data = s.data.name
	}
	return r
}

func (r *report) add(bed *testbed, p problem, timings []*timing) error {
	r.GPU, r.GPUs, r.Implementations = bed.gpu, bed.gpus, nil
	for _, inst := range bed.instances {
		r.Implementations = append(r.Implementations, description{inst.name, inst.version, inst.library})
	}
	next := newRow(p, timings)
	next.Bound = bed.bound
	r.Rows = append(r.Rows, next)
	if r.sweep.JSON {
		return nil
	}
	var text strings.Builder
	if len(r.Rows) == 1 {
		r.writePreamble(&text)
	}
	if title := r.titleOf(next); title != r.title {
		r.title = title
		r.writeHeading(&text, p)
	}
	r.writeRow(&text, next)
	_, err := io.WriteString(r.out, text.String())
	return errors.WithStack(err)
}

func (r *report) finish() error {
	if !r.sweep.JSON {
		return nil
	}
	encoder := json.NewEncoder(r.out)
	encoder.SetIndent("", "  ")
	return errors.WithStack(encoder.Encode(r.document))
}

func (r *report) writePreamble(text *strings.Builder) {
	fmt.Fprintf(text, "%s, %s", r.CPU, plural(r.CPUs, "CPU"))
	if r.GPUs > 0 {
		fmt.Fprintf(text, "; %s, %s", r.GPU, plural(r.GPUs, "GPU"))
	}
	text.WriteString("\n")
	for _, c := range r.Implementations {
		fmt.Fprintf(text, "  %-8s %s\n", c.Name, c.Version)
	}
	if r.RelayCeiling > 0 {
		fmt.Fprintf(text, "The relay that delays and loses packets carries up to %s GB/s in all.\n", figure(r.RelayCeiling))
	}
	fmt.Fprintf(text, "Times are the slowest rank's, and the median of %s. Results are checked in each.\n",
		plural(r.sweep.Rounds, "round"))
	if r.Link > 0 {
		text.WriteString("MB sent is for one call, by the counters of the host that sent most.\n")
	}
	if r.Link > 0 && r.Data == "" {
		text.WriteString("These whole numbers would flatter goccl's compression, so it is off unless you set it. See --data.\n")
	}
	if len(r.Implementations) > 1 {
		text.WriteString("Speedup is the fastest peer's time over goccl's.\n")
	} else if len(r.sweep.Peers) == 0 && !r.sweep.cuda {
		text.WriteString("No MPI was found to compare with: run `make peers`, or see --peers.\n")
	}
}

func (r *report) titleOf(next row) string {
	parts := []string{next.Op, next.Type, "out of place", plural(next.Ranks, "rank"), r.Device, "through torch"}
	if next.InPlace {
		parts[2] = "in place"
	}
	if next.Bound {
		parts[3] += " bound to cores"
	}
	if r.API == "c" {
		parts[5] = "through the C API"
	}
	if r.Link > 0 {
		parts = append(parts, r.describeNetwork(r.Hosts))
	} else if r.Hosts > 1 {
		parts = append(parts, fmt.Sprintf("on %d hosts over loopback", r.Hosts))
	}
	if r.Reducers > 0 {
		parts = append(parts, "with "+plural(r.Reducers, "reducing server"))
	}
	if r.Data != "" {
		parts = append(parts, "on the data "+strconv.Quote(r.Data))
	}
	if r.Bits != 0 {
		parts = append(parts, fmt.Sprintf("goccl in %d bits", r.Bits))
	}
	if r.Work {
		parts = append(parts, "with work between calls")
	}
	return strings.Join(parts, ", ")
}

func (r *report) writeHeading(text *strings.Builder, p problem) {
	fmt.Fprintf(text, "\n%s\n", r.title)
	p.count = 4 // whole float32 elements, whatever the type
	var lacking []string
	for _, c := range r.sweep.implementations {
		if adapted, _ := c.adapt(p, r.sweep.cuda); adapted.element != p.element {
			lacking = append(lacking, c.name)
		}
	}
	if len(lacking) > 0 {
		fmt.Fprintf(text, "Timed on float32 of equal bytes, for lack of %s: %s\n", p.element.name,
			strings.Join(lacking, ", "))
	}
	cells := []string{"size", "goccl µs", "algbw GB/s", "busbw GB/s"}
	for _, c := range r.Implementations[1:] {
		cells = append(cells, c.Name+" µs")
	}
	r.writeCells(text, cells, "speedup")
}

func (r *report) writeRow(text *strings.Builder, next row) {
	own := next.Results[0]
	cells := []string{formatSize(next.Bytes), figure(own.Time), figure(own.AlgBW), figure(own.BusBW)}
	for _, c := range r.Implementations[1:] {
		cells = append(cells, next.cellOf(c.Name, func(one result) float64 { return one.Time }))
	}
	speedup := "-"
	if next.FastestPeer != "" {
		speedup = figure(next.Speedup) + "x"
	}
	r.writeCells(text, cells, speedup)
	if r.Link == 0 {
		return
	}
	cells = []string{"MB sent", figure(own.Sent / 1e6), "", ""}
	for _, c := range r.Implementations[1:] {
		cells = append(cells, next.cellOf(c.Name, func(one result) float64 { return one.Sent / 1e6 }))
	}
	r.writeCells(text, cells, "")
}

func (r row) cellOf(name string, of func(result) float64) string {
	if i := slices.IndexFunc(r.Results, func(one result) bool { return one.Name == name }); i >= 0 {
		return figure(of(r.Results[i]))
	}
	return "-"
}

func (r *report) writeCells(text *strings.Builder, cells []string, speedup string) {
	for i, cell := range cells {
		width := 12
		if peer := i - 3; peer > 0 {
			width = max(width, len(r.Implementations[peer].Name)+5)
		}
		fmt.Fprintf(text, "%*s", width, cell)
	}
	if len(r.Implementations) > 1 {
		fmt.Fprintf(text, "%10s", speedup)
	}
	text.WriteString("\n")
}

// figure shows three significant digits, but all of the whole part and at most four decimals.
func figure(value float64) string {
	decimals := 0
	if value > 0 {
		decimals = min(max(2-int(math.Floor(math.Log10(value))), 0), 4)
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}
