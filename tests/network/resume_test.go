package network_test

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"goccl/core"
	"goccl/internal/netns"
)

// disturbance resets connections and flips bits at random moments. Its hosts' network must have the relay.
type disturbance struct {
	resets, flips atomic.Int64
	stop          func()
}

// disturb waits for up to pause between faults. One in ten is a flip. Only connections that wanted picks are reset.
func disturb(t *testing.T, hosts []*netns.Host, pause time.Duration, wanted func(netns.Connection) bool) *disturbance {
	d, done, rng := new(disturbance), make(chan struct{}), rand.New(rand.NewPCG(1, 1))
	var running sync.WaitGroup
	d.stop = sync.OnceFunc(func() {
		close(done)
		running.Wait()
	})
	t.Cleanup(d.stop)
	flip := func(host *netns.Host) error {
		flipped, err := host.FlipBit(func(s netns.Segment) bool { return isData(s) || isControl(s) })
		running.Go(func() {
			select {
			case <-flipped:
				d.flips.Add(1)
			case <-done:
			}
		})
		return err
	}
	running.Go(func() {
		for fault := 1; ; fault++ {
			select {
			case <-done:
				return
			case <-time.After(time.Duration(rng.Int64N(int64(pause)))):
			}
			var err error
			if host := hosts[rng.IntN(len(hosts))]; fault%10 == 0 {
				err = flip(host)
			} else {
				var count int
				count, err = host.Reset(func(c netns.Connection) bool { return wanted(c) && rng.IntN(2) == 0 })
				d.resets.Add(int64(min(count, 1)))
			}
			if err != nil {
				t.Error(err)
			}
		}
	})
	return d
}

func anyConnection(netns.Connection) bool { return true }

func TestResetsAndFlipsChangeNoBit(t *testing.T) {
	for protection, env := range map[string][]string{"TLS": {portRange}, "checksums only": {portRange, "GOCCL_TLS=0"}} {
		t.Run(protection, func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 3, Rate: 20e6, Relay: true})
			j := job{script: script{Elements: 100_000, Rounds: 40}, hosts: h, env: env}
			r := j.ready(t)
			d := disturb(t, h, 60*time.Millisecond, anyConnection)
			// The race detector can slow a handshake until the next reset always comes first.
			defer time.AfterFunc(8*time.Second, d.stop).Stop()
			j.verify(t, r.proceed())
			if d.resets.Load() == 0 || d.flips.Load() == 0 {
				t.Errorf("there were %d resets and %d flips", d.resets.Load(), d.flips.Load())
			}
		})
	}
}

func TestAJobStartsThroughResets(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 3, Delay: 2 * time.Millisecond})
	disturb(t, h, 200*time.Millisecond, anyConnection)
	job{script: short, hosts: h, env: []string{portRange}}.run(t)
}

// The message needs two seconds, and is with the sender's kernel long before that.
func TestARankThatLeavesAfterAResetStillGetsItsDataThrough(t *testing.T) {
	t.Parallel()
	for name, exits := range map[string]bool{"it exits": true, "it destroys": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 2, Rate: 100e3})
			r := job{script: script{Elements: 50_000, Rounds: 1, OneWay: core.Broadcast, Exits: exits}, hosts: h, env: []string{uncompressed}}.ready(t).proceed().proceed()
			time.Sleep(700 * time.Millisecond)
			if count, err := h[1].Reset(nil); count == 0 {
				t.Fatal("nothing was reset: ", err)
			}
			r.result(t)
		})
	}
}

func TestAKilledRankIsNamedAfterItsLinksHaveResumed(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 3})
	r := job{script: endless, hosts: h, env: []string{"GOCCL_HEARTBEAT_TIMEOUT=600"}}.ready(t).proceed()
	for range 3 {
		time.Sleep(100 * time.Millisecond)
		_, err := h[2].Reset(nil)
		must(t, err)
	}
	must(t, r.all[2].Process.Kill())
	for _, p := range r.all[:2] {
		wantParts(t, p.expect(t, "error"), "rank 2 (host host2", "exited")
	}
}

func TestARankThatExitsWaitsOutAnOutage(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 2, Rate: 100e3})
	r := job{script: script{Elements: 50_000, Rounds: 1, OneWay: core.Broadcast, Exits: true}, hosts: h, env: []string{uncompressed}}.ready(t).proceed().proceed()
	time.Sleep(700 * time.Millisecond)
	must(t, h[1].Cut())
	if count, err := h[0].Reset(nil); count == 0 {
		t.Fatal("nothing was reset: ", err)
	}
	time.Sleep(12 * time.Second)
	must(t, h[1].Restore())
	r.result(t)
}
