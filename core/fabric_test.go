package core

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"goccl/core/internal/gpu"
	"goccl/core/internal/mesh"
)

// The ranks believe that they have adapters, and libfabric has no provider for those. So a rank that loads it must say so.
func TestLibfabricIsTriedOnlyBetweenHosts(t *testing.T) {
	machine := mesh.NewMachine(mesh.Hardware{HasAdapters: func() bool { return true }})
	runOn(t, func(int) platform { return platform{machine, gpu.ThisProcess} })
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
			if kind := linkType(comms[0], 1); kind == "*fabric.link" {
				t.Error("libfabric is used")
			}
		})
	}
}
