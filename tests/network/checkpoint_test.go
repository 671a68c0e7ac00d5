package network_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"goccl/internal/netns"
	"goccl/internal/redistest"
)

func TestTrainingThatIsMovedEndsWithTheSameWeights(t *testing.T) {
	python := os.Getenv("GOCCL_TEST_PYTHON")
	if python == "" {
		t.Skip("GOCCL_TEST_PYTHON names no interpreter; `make test` sets it")
	}
	h, directory := simulate(t, netns.Config{Hosts: 2, NoIPv6: true}), t.TempDir()
	place := filepath.Join(directory, "place")
	var trainers []*process
	for rank, host := range []*netns.Host{h[0], h[1], h[1]} {
		env := []string{"OMP_NUM_THREADS=1", "GOCCL_TOKEN=x", "NCCL_CHECKPOINT_KVS_PATH=" + place}
		trainers = append(trainers, launch(t, host, env, python, "testdata/move.py", filepath.Join(directory, "store"), fmt.Sprint(rank), "3"))
	}
	for move, open := range []func(ip string) string{
		func(ip string) string {
			if !redistest.StartWith(t, h[1].Start, ip, 6379) {
				t.Fatal("redis-server did not start")
			}
			return ip + ":6379"
		},
		func(ip string) string {
			serve(t, h[1], ip+":7000", "GOCCL_TOKEN=x")
			return "goccl://" + ip + ":7000"
		},
	} {
		for _, p := range trainers {
			p.expect(t, "prepared")
			held, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", p.Process.Pid))
			files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.Process.Pid))
			for _, file := range files {
				target, _ := os.Readlink(file)
				held = append(held, target...)
			}
			// DDP's buckets are in the process's own heap. No other's may be left, nor any other shared memory.
			heaps := map[string]bool{}
			for _, mapping := range regexp.MustCompile(`(\d+) +/memfd:goccl-heap`).FindAllSubmatch(held, -1) {
				heaps[string(mapping[1])] = true
			}
			others := strings.ReplaceAll(string(held), "memfd:goccl-heap", "")
			if len(files) == 0 || len(heaps) > 1 || strings.Contains(others, "socket:") || strings.Contains(others, "memfd:") {
				t.Errorf("a prepared rank holds:\n%s", held)
			}
		}
		for i, host := range h {
			for _, command := range []string{"address flush", fmt.Sprintf("address add 10.%d.0.%d/24", 200+move, 9-i)} {
				_, err := host.Output("ip", append(strings.Fields(command), "dev", netns.Interface)...)
				must(t, err)
			}
		}
		must(t, os.WriteFile(place, []byte(open(fmt.Sprintf("10.%d.0.8", 200+move))), 0o600))
		ranks{all: trainers}.proceed()
	}
	for _, p := range trainers {
		if weights := strings.Fields(p.expect(t, "weights")); len(weights) != 2 || weights[0] != weights[1] {
			t.Errorf("left alone, and moved: %v", weights)
		}
	}
}
