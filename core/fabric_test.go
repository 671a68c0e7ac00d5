package core

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

// The ranks believe that they have adapters, and libfabric has no provider for those. So a rank that loads it must say so.
func TestLibfabricIsTriedOnlyBetweenHosts(t *testing.T) {
	realHas := hasAdapters
	t.Cleanup(func() { hasAdapters = realHas; lastNearby.Store("") })
	hasAdapters = func() bool { return true }
	for name, c := range map[string]struct {
		host    func(rank int) int
		setting [2]string
		tried   bool
	}{
		"one host":                       {func(int) int { return 0 }, [2]string{"NCCL_SHM_DISABLE", "0"}, false},
		"one host with no shared memory": {func(int) int { return 0 }, [2]string{"NCCL_SHM_DISABLE", "1"}, false},
		"two hosts":                      {alone, [2]string{"NCCL_SHM_DISABLE", "0"}, true},
		"two hosts, unencrypted":         {alone, [2]string{"GOCCL_TLS", "0"}, true},
		"two hosts that must encrypt":    {alone, [2]string{"GOCCL_TLS", "1"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			log := filepath.Join(t.TempDir(), "log")
			t.Setenv("NCCL_DEBUG", "WARN")
			t.Setenv("NCCL_DEBUG_FILE", log)
			t.Setenv("NCCL_IB_HCA", "=no_such_adapter")
			t.Setenv(c.setting[0], c.setting[1])
			place(t, c.host)
			comms := connect(t, 2)
			each(t, comms, func(c *Comm) error { return doAll(c, sum(floats(4))) })
			text, _ := os.ReadFile(log) // there is none if nothing was logged
			if bytes.Contains(text, []byte("cannot use libfabric")) != c.tried {
				t.Errorf("want tried %t, in:\n%s", c.tried, text)
			}
			if kind := fmt.Sprintf("%T", comms[0].links[1]); kind == "*fabric.link" {
				t.Error("libfabric is used")
			}
		})
	}
}

func TestTrialsReachEveryRankOnAndAcrossRails(t *testing.T) {
	hosts := []int32{0, 0, 0, 1, 1, 1, 2, 2, 2}
	want := [][]int{{3, 4}, {4, 5}, {5, 3}, {6, 7}, {7, 8}, {8, 6}, {0, 1}, {1, 2}, {2, 0}}
	for own := range hosts {
		peers := slices.DeleteFunc([]int{0, 1, 2, 3, 4, 5, 6, 7, 8}, func(rank int) bool { return hosts[rank] == hosts[own] })
		if got := trialPartners(own, peers, hosts); !slices.Equal(got, want[own]) {
			t.Errorf("rank %d tries %v, want %v", own, got, want[own])
		}
	}
	if got := trialPartners(1, []int{0}, []int32{0, 1}); !slices.Equal(got, []int{0}) {
		t.Errorf("one of two ranks tries %v", got)
	}
}
