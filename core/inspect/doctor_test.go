package inspect

import (
	"errors"
	"os"
	"strings"
	"testing"

	"goccl/core/internal/cuda"
)

func TestDoctorFindsProblemsAndTheirRemedies(t *testing.T) {
	for variable, want := range map[string]string{
		"GOCCL_TIMEOUT=soon":         `PROBLEM settings GOCCL_TIMEOUT="soon"`,
		"NCCL_SOCKET_IFNAME=nowhere": `PROBLEM interfaces no interface that is up matches "nowhere" -> Unset`,
		"NCCL_TOPO_FILE=doc.go":      "PROBLEM topology doc.go, line",
		"WORLD_SIZE=2":               "PROBLEM job the ranks have no place to meet: set NCCL_COMM_ID",
	} {
		t.Run(variable, func(t *testing.T) {
			name, value, _ := strings.Cut(variable, "=")
			t.Setenv("RANK", "0")
			t.Setenv(name, value)
			var out strings.Builder
			if Doctor(t.Context(), &out, "no-python", "", Text) == nil {
				t.Error("no error")
			}
			wantParts(t, out.String(), want, "ok shared memory works", "PROBLEM torch no-python: exec")
		})
	}
}

func TestDoctorJudgesDriversAndGPUs(t *testing.T) {
	var f findings
	f.checkGPUs(false, 0, nil, errors.New("no library"))
	f.checkGPUs(true, 0, nil, errors.New("no library"))
	f.checkGPUs(true, 11080, nil, nil)
	f.checkGPUs(true, 12040, []cuda.Device{{Model: "old", SM: 61}, {Model: "new", SM: 90, Peers: []bool{true, false}}}, nil)
	var out strings.Builder
	writeFindings(&out, f)
	wantParts(t, out.String(), "ok driver there is no NVIDIA GPU", "PROBLEM driver no library", "PROBLEM driver it is for CUDA 11.8",
		"ok driver for CUDA 12.4", "PROBLEM GPUs GPU 0, old, has compute capability 6.1", "ok GPUs GPU 1: new, with peer access to [0]")
}

func TestDoctorRunsTheBackend(t *testing.T) {
	python := os.Getenv("GOCCL_TEST_PYTHON")
	if python == "" {
		t.Skip("GOCCL_TEST_PYTHON names no interpreter; `make test` sets it")
	}
	var f findings
	f.checkTorch(t.Context(), python)
	t.Setenv("GOCCL_CACHE_DIR", "/dev/null/cache")
	f.checkTorch(t.Context(), python)
	var out strings.Builder
	writeFindings(&out, f)
	wantParts(t, out.String(), "runs the backend of goccl", "PROBLEM torch", "cannot write to its cache")
}
