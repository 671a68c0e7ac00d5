package network_test

// These benchmarks need what goccl bench cannot arrange: a fault during a run, NAT, or calls that overlap. `make bench-networks` runs them.

import (
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"goccl/internal/netns"
)

// times returns the seconds of a Timed script's next calls.
func (p *process) times(t testing.TB, calls int) (seconds []float64) {
	for range calls {
		took, err := strconv.ParseFloat(p.expect(t, "took"), 64)
		must(t, err)
		seconds = append(seconds, took)
	}
	return seconds
}

// withoutCompression keeps the scripts' small whole numbers from making a link look faster than it is.
func withoutCompression(b *testing.B) { b.Setenv("GOCCL_COMPRESSION", "off") }

// All that two ranks send each other enters the server's link, and leaves by it.
func BenchmarkRelay(b *testing.B) {
	const rate, bytes = 400e6 / 8, 32 << 20
	withoutCompression(b)
	h := simulate(b, netns.Config{Hosts: 3, Rate: rate, NAT: behindNAT(0, 1)})
	seconds := atServer(b, h, script{Elements: bytes / 4, Rounds: 5, Timed: true}).ready(b).proceed().all[0].times(b, 5)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(100*2*bytes/median(seconds)/rate, "%-of-the-server's-link")
}

func BenchmarkPulledCable(b *testing.B) {
	const bytes, calls = 4 << 20, 25
	withoutCompression(b)
	rates := []float64{400e6 / 8, 200e6 / 8}
	for _, how := range []string{"unplugged", "silent"} {
		for lost := range rates {
			b.Run(fmt.Sprint(how, "-", 8*rates[lost]/1e6, "Mbit"), func(b *testing.B) {
				h := simulate(b, netns.Config{Hosts: 2, Cables: rates})
				p := job{script: script{Elements: bytes / 4, Rounds: 2 * calls, Timed: true}, hosts: h}.ready(b).proceed().all[0]
				p.times(b, calls)
				time.Sleep(20 * time.Millisecond) // into the next call
				must(b, map[string]func() error{"unplugged": h[1].Cables[lost].Unplug, "silent": h[1].Cables[lost].Cut}[how]())
				seconds := p.times(b, calls)
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(slices.Max(seconds), "s-longest-call")
				b.ReportMetric(100*bytes/median(seconds)/rates[1-lost], "%-of-the-other-cable")
			})
		}
	}
}

func BenchmarkTenSmallCalls(b *testing.B) {
	const roundTrip = 100 * time.Millisecond
	h := simulate(b, netns.Config{Hosts: 2, Delay: roundTrip})
	r := job{script: script{Elements: 1, Overlapped: 10}, hosts: h}.ready(b)
	began := time.Now()
	r.proceed().all[0].expect(b, "sockets")
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(time.Since(began))/float64(roundTrip), "round-trips")
}
