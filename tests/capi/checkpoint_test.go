package capi_test

import (
	"os"
	"path/filepath"
	"testing"

	"goccl/internal/redistest"
)

func TestCheckpointsKeepEveryHandle(t *testing.T) {
	place := filepath.Join(t.TempDir(), "kvs")
	must(t, os.WriteFile(place, []byte(redistest.Start(t)+"\n"), 0o600))
	for _, env := range []string{"LD_PRELOAD=" + libraries + "/libnccl-checkpoint-shim.so", "NCCL_SHM_DISABLE=1"} {
		if out := run(t, []string{"NCCL_CHECKPOINT_KVS_PATH=" + place, "NCCL_SOCKET_IFNAME=lo", env}, scenarios(t), "_checkpoint"); out != "" {
			t.Errorf("with %s it printed:\n%s", env, out)
		}
	}
}
