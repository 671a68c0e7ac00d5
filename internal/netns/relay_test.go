package netns

import (
	"bytes"
	"crypto/rand"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"
)

func noise(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

// counter reads one of the kernel's counters, such as TcpRetransSegs.
func counter(t *testing.T, h *Host, name string) string {
	t.Helper()
	output, err := h.Output("nstat", "--ignore", "--noupdate", "--zeros", name)
	must(t, err)
	return strings.Fields(output)[2]
}

// A sleep never ends early, so this holds on a machine of any speed.
func TestDelayIsBetweenEveryPairOfHosts(t *testing.T) {
	const delay = 20 * time.Millisecond
	hosts := network(t, Config{Hosts: 3, Delay: delay})
	for i, h := range hosts {
		next := hosts[(i+1)%len(hosts)]
		for _, address := range []netip.Addr{next.IPv4, next.IPv6} {
			if took := echo(t, h, serve(t, next, address, 0), []byte("x")); took < delay {
				t.Errorf("a round trip to %v took %v", address, took)
			}
		}
	}
	echo(t, hosts[0], serve(t, hosts[1], hosts[1].IPv4, 0), noise(4*blockSize))
}

func TestTCPRepairsLoss(t *testing.T) {
	hosts := network(t, Config{Hosts: 2, Loss: 0.02})
	for _, address := range []netip.Addr{hosts[1].IPv4, hosts[1].IPv6} {
		before := counter(t, hosts[0], "TcpRetransSegs")
		echo(t, hosts[0], serve(t, hosts[1], address, 0), noise(2e6))
		if counter(t, hosts[0], "TcpRetransSegs") == before {
			t.Errorf("nothing was sent again to %v", address)
		}
	}
	for _, name := range []string{"IpInHdrErrors", "IpExtInTruncatedPkts", "Ip6InTruncatedPkts", "TcpInErrs"} {
		if count := counter(t, hosts[1], name); count != "0" {
			t.Errorf("%s is %s: the relay made bad packets", name, count)
		}
	}
}

func TestLossTakesSinglePacketsOutOfAFrame(t *testing.T) {
	const header = packetAt + ipv4Header
	f := append(make(frame, header+tcpHeader), "aabbccdde"...)
	f[gsoTypeAt], f[gsoSizeAt] = 1, 2
	f[packetAt-2], f[packetAt], f[packetAt+9] = 0x08, 0x45, syscall.IPPROTO_TCP
	f[header+12], f[header+tcpFlags] = 5<<4, tcpFIN
	for pattern, want := range map[string]string{
		".....": "0aabbccdde!", "x....": "2bbccdde!", "..x..": "0aabb 6dde!", ".x.xx": "0aa 4cc", "xxxxx": "",
	} {
		fates := bytes.NewBufferString(pattern)
		var parts []string
		f.survivors(func() bool { return fates.Next(1)[0] == 'x' }, func(p frame) {
			sequence, fin := '0'+rune(p[header+tcpSequence+3]), strings.Repeat("!", int(p[header+tcpFlags]))
			parts = append(parts, string(sequence)+string(p[header+tcpHeader:])+fin)
		})
		if got := strings.Join(parts, " "); got != want {
			t.Errorf("losing %s left %q, want %q", pattern, got, want)
		}
	}
}

func TestRelayCeiling(t *testing.T) {
	t.Parallel()
	_, err := RelayCeiling(30 * time.Millisecond)
	mustOrSkip(t, err)
}

// BenchmarkRelay reports what plain TCP gets through the relay, both ways together, and the CPU that TCP and the relay take.
func BenchmarkRelay(b *testing.B) {
	const long = 100 * time.Millisecond
	for _, c := range []struct {
		name string
		Config
	}{
		{"no relay", Config{}},
		{"2ms", Config{Delay: 2 * time.Millisecond}},
		{"400Mbit no relay", Config{Rate: 50e6}},
		{"400Mbit 100ms", Config{Rate: 50e6, Delay: long}},
		{"400Mbit 100ms 0.1% lost", Config{Rate: 50e6, Delay: long, Loss: 0.001}},
		{"1Gbit 40ms", Config{Rate: 125e6, Delay: 40 * time.Millisecond}},
	} {
		b.Run(c.name, func(b *testing.B) {
			c.Hosts = 2
			n, err := New(c.Config)
			if err != nil {
				b.Skip(err)
			}
			defer n.Close()
			start, before := time.Now(), cpuTime()
			rate, err := throughput(n.Hosts[0], n.Hosts[1], 4, 20*c.Delay, 2*time.Second)
			if err != nil {
				b.Fatal(err)
			}
			b.ReportMetric(rate*8/1e6, "Mbit/s")
			b.ReportMetric(float64(cpuTime()-before)/float64(time.Since(start)), "cores")
		})
	}
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
