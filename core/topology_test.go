package core

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"goccl/core/internal/topo"
)

// startDescribed starts two ranks with a topology file, and returns their log and the path of their dump.
func startDescribed(t *testing.T, box string) (log, dump string) {
	directory := t.TempDir()
	file, dump, log := filepath.Join(directory, "box.xml"), filepath.Join(directory, "dump.xml"), filepath.Join(directory, "log")
	if err := os.WriteFile(file, []byte(box), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("NCCL_TOPO_FILE", file)
	t.Setenv("NCCL_TOPO_DUMP_FILE", dump)
	t.Setenv("NCCL_DEBUG", "INFO")
	t.Setenv("NCCL_DEBUG_FILE", log)
	each(t, connect(t, 2), func(c *Comm) error { return c.Do(ctx, sum(floats(4))) })
	text, err := os.ReadFile(log)
	if err != nil {
		t.Fatal(err)
	}
	return string(text), dump
}

func TestAJobLogsAndDumpsItsTopology(t *testing.T) {
	log, dump := startDescribed(t, pcieBox)
	dumped, err := topo.Read(dump)
	if err != nil {
		t.Fatal(err)
	}
	described := 0
	for _, gpu := range dumped.Devices(topo.GPU) {
		if strings.HasPrefix(gpu.BusID, "00ff:") && strings.Contains(log, gpu.BusID) {
			described++
		}
	}
	if described != 4 {
		t.Errorf("%d of 4 GPUs are in both the dump and the log:\n%s\n%s", described, dumped.XML(), log)
	}
}

func TestABrokenTopologyFileOnlyWarnsAJobOnHostMemory(t *testing.T) {
	if log, _ := startDescribed(t, "<system>\n<cpu>\n</system>"); !strings.Contains(log, "topology: ") || !strings.Contains(log, "line 3") {
		t.Errorf("the warning or its line is missing from:\n%s", log)
	}
}
