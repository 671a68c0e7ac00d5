package inspect

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/cuda/cudatest"
	"goccl/core/internal/gpu/kernels/simulate"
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

// doubles is a driver with several GPUs.
type doubles struct {
	cuda.Driver
	gpus []cuda.Context
}

func (m doubles) Count() int { return len(m.gpus) }

func (m doubles) Open(ordinal int) (cuda.Context, error) {
	if m.gpus[ordinal] == nil {
		return nil, errors.New("the device is busy")
	}
	return m.gpus[ordinal], nil
}

// mute stands for a GPU whose stores do not reach its peers: once it has one, its kernels do nothing.
type mute struct {
	cuda.Context
	hasPeer bool
}

func (m *mute) EnablePeerAccess(uuid [16]byte) error {
	m.hasPeer = true
	return m.Context.EnablePeerAccess(uuid)
}

func (m *mute) Launch(s cuda.Stream, f cuda.Function, grid cuda.Grid, argument []byte) error {
	if m.hasPeer {
		return nil
	}
	return m.Context.Launch(s, f, grid, argument)
}

func TestDoctorTriesPeerAccess(t *testing.T) {
	for name, c := range map[string]struct {
		spoil    func(*doubles, []*cudatest.Process, *config.Settings)
		problems int
		want     string
	}{
		"sound": {func(*doubles, []*cudatest.Process, *config.Settings) {}, 0, "ok peer access the self-test passes between GPUs 0-1"},
		"denied": {func(_ *doubles, gpus []*cudatest.Process, _ *config.Settings) { gpus[1].Reaches = cuda.NoReach },
			0, "host memory is used, between GPUs 0-1"},
		"disabled": {func(_ *doubles, _ []*cudatest.Process, s *config.Settings) { s.NoP2P = true }, 0, "because of NCCL_P2P_DISABLE"},
		"busy": {func(m *doubles, _ []*cudatest.Process, _ *config.Settings) { m.gpus[1] = nil },
			1, "PROBLEM GPUs GPU 1 cannot run goccl's kernels: cannot use GPU 1: the device is busy"},
		"mute": {func(m *doubles, _ []*cudatest.Process, _ *config.Settings) { m.gpus[1] = &mute{Context: m.gpus[1]} },
			1, "PROBLEM peer access GPUs 0 and 1 claim it, but as ranks 0 and 1 they fail: the self-test"},
	} {
		t.Run(name, func(t *testing.T) {
			double := cudatest.New(1, simulate.Kernels(), func(problem string) { t.Error(problem) })
			defer double.Stop()
			gpus := []*cudatest.Process{double.NewProcess(), double.NewProcess()}
			var m doubles
			for i, g := range gpus {
				g.UUID, g.BusID, g.Reaches, g.Siblings = byte(i+1), fmt.Sprintf("0000:f%d:00.0", i), cuda.ByNVLink, []*cudatest.Process{gpus[1-i]}
				m.gpus = append(m.gpus, g)
			}
			settings := config.Settings{Routing: config.Routing{PeerLevel: config.SYS}}
			c.spoil(&m, gpus, &settings)

			var f findings
			f.tryGPUs(t.Context(), m, []cuda.Device{{SM: 90}, {SM: 90}}, &settings)
			var out strings.Builder
			writeFindings(&out, f)
			wantParts(t, out.String(), "ok GPUs GPU 0 runs goccl's kernels", c.want)
			if f.problems() != c.problems || double.Allocated() != 0 {
				t.Errorf("%d problems, want %d; %d bytes are left on the GPUs", f.problems(), c.problems, double.Allocated())
			}
		})
	}
}
