package inspect

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"goccl/core/internal/status"
	"goccl/core/internal/trace"
)

// writeLinks takes a list from status.LinksOf. It shows the slowest few, and any others that have had failures.
func writeLinks(out io.Writer, indent string, links []status.Link) {
	const slowestShown, mostShown = 12, 24
	if len(links) == 0 {
		return
	}
	rows := [][]string{{"link", "sent", "compression", "throughput", "round trip", "reconnections", "path"}}
	for i, l := range links {
		if i >= slowestShown && (l.Reconnections == 0 && !l.Relayed || len(rows) > mostShown) {
			continue
		}
		path := "direct"
		if l.Relayed {
			path = "relayed"
		} else if l.Paths > 1 {
			path = fmt.Sprint(l.Paths, " cables")
		}
		rows = append(rows, []string{fmt.Sprintf("%d to %d", l.From, l.To), size(l.Bytes), ratio(l), bitRate(l.Speed),
			brief(time.Duration(l.RoundTrip * float64(time.Second))), fmt.Sprint(l.Reconnections), path})
	}
	writeTable(out, indent, rows)
	if more := len(links) + 1 - len(rows); more > 0 {
		fmt.Fprintf(out, "%sand %d more links\n", indent, more)
	}
	if slow := status.FindSlow(links); slow != nil {
		fmt.Fprintf(out, "%sslow link: %s at %s, where the others carry %s\n", indent, nameSlow(slow),
			bitRate(slow.Links[len(slow.Links)/2].Speed), bitRate(slow.Typical))
	}
}

func nameSlow(slow *status.SlowLinks) string {
	const mostNamed = 4
	if slow.Rank != nil {
		return fmt.Sprintf("the links of rank %d, each", *slow.Rank)
	}
	var names []string
	for _, l := range slow.Links[:min(len(slow.Links), mostNamed)] {
		names = append(names, fmt.Sprintf("%d to %d", l.From, l.To))
	}
	if more := len(slow.Links) - mostNamed; more > 0 {
		names = append(names, fmt.Sprint(more, " more"))
	}
	return strings.Join(names, ", ") + ","
}

func ratio(l status.Link) string {
	if l.Saved == 0 {
		return "none"
	}
	return fmt.Sprintf("%.2fx", float64(l.Bytes+l.Saved)/float64(l.Bytes))
}

func bitRate(bytesPerSecond float64) string {
	switch bits := 8 * bytesPerSecond; {
	case bits == 0:
		return "unknown"
	case bits < 999.5e6:
		return fmt.Sprintf("%.3g Mbit/s", bits/1e6)
	default:
		return fmt.Sprintf("%.3g Gbit/s", bits/1e9)
	}
}

// writeTracedLinks has a table for each communicator that has recorded its links.
func writeTracedLinks(out io.Writer, processes []*trace.Process) {
	byID := map[string][]status.Rank{}
	for _, p := range processes {
		for key, links := range p.Links {
			comm := p.Comms[key]
			byID[comm.ID] = append(byID[comm.ID], status.Rank{Rank: comm.Rank, Links: links})
		}
	}
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		fmt.Fprintf(out, "\nlinks of communicator %s\n", printable(id))
		writeLinks(out, "", status.LinksOf(byID[id]))
	}
}
