package network_test

import (
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"goccl/core"
	"goccl/internal/netns"
)

// A process takes its first port for data, and its second for control.
const portRange, dataPort, controlPort = "GOCCL_PORT_RANGE=20000-20001", 20000, 20001

// protections leave the bytes on the wire as the tests expect them.
var protections = map[string][]string{"TLS": {portRange, uncompressed}, "checksums only": {portRange, uncompressed, "GOCCL_TLS=0"}}

const uncompressed = "GOCCL_COMPRESSION=off"

// flipper flips one bit of what reaches a host, each time that it is armed.
type flipper struct{ armed atomic.Bool }

// flipAt damages the byte at an offset in the next segment that is wanted. A negative offset counts from the end.
func flipAt(t *testing.T, host *netns.Host, offset int, wanted func(netns.Segment) bool) *flipper {
	f := new(flipper)
	must(t, host.Tamper(func(s netns.Segment) {
		if len(s.Payload) > max(offset, -offset) && wanted(s) && f.armed.Swap(false) {
			s.Payload[(offset+len(s.Payload))%len(s.Payload)] ^= 0x10
		}
	}))
	return f
}

func isData(s netns.Segment) bool    { return s.To == dataPort }
func isControl(s netns.Segment) bool { return s.To == controlPort || s.From == controlPort }

func wantDamage(t *testing.T, p *process) {
	t.Helper()
	wantParts(t, p.expect(t, "error"), "rank 0 (host host0", "rank 1 (host host1", "damaged on the way")
}

func (f *flipper) wantFlipped(t *testing.T) {
	t.Helper()
	if f.armed.Load() {
		t.Error("nothing was damaged")
	}
}

// Nothing follows the message, so a receiver that believed a damaged length would wait for ever.
func TestADamagedMessageIsSentAgain(t *testing.T) {
	for protection, env := range protections {
		for part, offset := range map[string]int{
			"record's length": 1, "TLS length or call header": 11, "frame's length": 33, "payload": 600, "checksum": -1,
		} {
			t.Run(protection+"/"+part, func(t *testing.T) {
				t.Parallel()
				h := simulate(t, netns.Config{Hosts: 2, NoIPv6: true})
				f := flipAt(t, h[1], offset, func(s netns.Segment) bool { return isData(s) && len(s.Payload) > 1200 })
				r := job{script: script{Elements: 300, Rounds: 1, OneWay: core.Send}, hosts: h, env: env}.ready(t)
				f.armed.Store(true)
				r.proceed().proceed().result(t)
				f.wantFlipped(t)
			})
		}
	}
}

func TestDamageIsMendedHoweverTheMessageIsAwaited(t *testing.T) {
	for name, s := range map[string]script{"from any rank": {FromAny: true}, "from a rank that exits": {Exits: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 2, NoIPv6: true})
			f := flipAt(t, h[1], 600, isData)
			s.Elements, s.Rounds, s.OneWay = 300, 1, core.Send
			r := job{script: s, hosts: h, env: []string{portRange}}.ready(t)
			f.armed.Store(true)
			r.proceed().proceed().result(t)
			f.wantFlipped(t)
		})
	}
}

func TestADamagedAllReduceGivesRightResults(t *testing.T) {
	for name, env := range map[string][]string{"three streams": {portRange, "NCCL_NSOCKS_PERTHREAD=3"}, "checksums only": protections["checksums only"]} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 2, NoIPv6: true})
			f := flipAt(t, h[1], 3000, isData)
			j := job{script: short, hosts: h, env: env}
			r := j.ready(t)
			f.armed.Store(true)
			j.verify(t, r.proceed())
			f.wantFlipped(t)
		})
	}
}

func TestALinkThatDamagesEveryFrameIsNamed(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 2, NoIPv6: true})
	var armed atomic.Bool
	must(t, h[1].Tamper(func(s netns.Segment) {
		if armed.Load() && len(s.Payload) > 2500 {
			s.Payload[2500] ^= 1
		}
	}))
	r := job{script: short, hosts: h, env: []string{portRange, "GOCCL_HEARTBEAT_TIMEOUT=2"}}.ready(t)
	armed.Store(true)
	for _, p := range r.proceed().all {
		wantDamage(t, p)
	}
}

// Only TCP links resume.
func TestDamageUnderLibfabricFailsOnEveryRank(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 2, NoIPv6: true})
	f := flipAt(t, h[1], 3000, func(netns.Segment) bool { return true })
	env := []string{portRange, "GOCCL_TLS=0", "NCCL_NET=Libfabric", "NCCL_IB_DISABLE=1", "FI_PROVIDER=tcp", "NCCL_DEBUG=INFO"}
	r := job{script: short, hosts: h, env: env}.ready(t)
	if log := r.all[0].log.String(); strings.Contains(log, "using TCP") {
		missingFabric(t, log)
	}
	f.armed.Store(true)
	for _, p := range r.proceed().all {
		wantDamage(t, p)
	}
}

// missingFabric skips the test if the log shows that there is no libfabric, except in CI; and else fails it.
func missingFabric(t *testing.T, log string) {
	t.Helper()
	if strings.Contains(log, "libfabric.so.1") && os.Getenv("CI") == "" {
		t.Skip("libfabric is not installed")
	}
	t.Fatal("libfabric was not used:\n", log)
}

// The segments of a connection begin with the proof of the secret, which has no checksums yet. TLS's handshake, the
// rendezvous or the stream's hello, and the first messages follow.
func TestAJobSurvivesDamageWhileConnecting(t *testing.T) {
	for protection, env := range protections {
		for kind, c := range map[string]struct {
			wanted   func(netns.Segment) bool
			host     int
			segments []int32
		}{
			"data":             {isData, 1, []int32{1, 2}},
			"control to root":  {isControl, 0, []int32{1, 2, 4}},
			"control to other": {isControl, 1, []int32{1, 3}},
		} {
			for _, number := range c.segments {
				t.Run(fmt.Sprint(protection, "/", kind, "/", number), func(t *testing.T) {
					t.Parallel()
					h := simulate(t, netns.Config{Hosts: 2, NoIPv6: true})
					var seen atomic.Int32
					f := flipAt(t, h[c.host], 12, func(s netns.Segment) bool { return c.wanted(s) && seen.Add(1) == number })
					f.armed.Store(true)
					job{script: script{Elements: 1000, Rounds: 1}, hosts: h, env: env}.run(t)
					f.wantFlipped(t)
				})
			}
		}
	}
}
