package chaos_test

// This file has the faults that hit a network of namespaces.

import (
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"goccl/internal/netns"
)

// networkFaultIsDue is what the victim prints. Only the test can reach the network.
const networkFaultIsDue = "fault"

func (s *scenario) simulateHosts(t *testing.T) []*netns.Host {
	config := netns.Config{Hosts: 3, Relay: s.fault == "flip"}
	if s.fault == "pull" {
		config.Cables = []float64{100e6, 50e6}
	}
	network, err := netns.New(config)
	if errors.Is(err, netns.ErrUnavailable) {
		t.Skip(err)
	}
	must(t, err)
	t.Cleanup(network.Close)
	return network.Hosts
}

// disturb brings the fault on the victim's host. Resets and flips come several times, so that some hit a link while it resumes.
func (s *scenario) disturb(host *netns.Host) (err error) {
	r := rand.New(rand.NewPCG(s.seed, 1))
	switch s.fault {
	case "cut":
		return host.Cut()
	case "pull":
		cable := pick(r, host.Cables...)
		return pick(r, cable.Unplug, cable.Cut)()
	}
	for i := 0; i < 5 && err == nil; i++ {
		if s.fault == "flip" {
			_, err = host.FlipBit(func(netns.Segment) bool {
				s.landed.Store(true)
				return true
			})
		} else {
			var count int
			count, err = host.Reset(nil)
			s.landed.CompareAndSwap(false, count > 0)
		}
		time.Sleep(time.Duration(logUniform(r, 20_000)) * time.Microsecond)
	}
	return err
}

func (s *scenario) checkUnharmed(t *testing.T, outcomes []*outcome) {
	for rank, o := range outcomes {
		if s.isHarmless() && o != nil && (o.Error != "" || o.Faulted) {
			t.Errorf("rank %d failed", rank)
		}
	}
}

// checkFaultsLanded is for a whole campaign, since one scenario may have no connection or packet left when its fault comes.
func checkFaultsLanded(t *testing.T, counts map[string]int) {
	if tried := counts["reset"] + counts["flip"]; tried >= 10 && counts[landed] < tried/2 {
		t.Errorf("only %d of %d resets and flips hit anything", counts[landed], tried)
	}
}

const landed = "reset or flip that hit"
