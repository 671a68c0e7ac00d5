package core

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
	"unsafe"

	"goccl/core/internal/cuda"
)

// These are whole jobs on described machines, under the driver's double.

// boxOf describes CPUs, each with a switch of PCIe switches of GPUs. GPU i has bus id 00ff:i.
func boxOf(links string, cpus ...[][]int) string {
	text := `<system version="1">`
	for numa, switches := range cpus {
		text += fmt.Sprintf(`<cpu numaid="%d"><pci busid="00fe:%02x:00.0" class="0x060400">`, numa, numa)
		for i, gpus := range switches {
			text += fmt.Sprintf(`<pci busid="00fd:%x%x:00.0" class="0x060400">`, numa, i)
			for _, gpu := range gpus {
				text += fmt.Sprintf(`<pci busid="00ff:%02x:00.0" class="0x030200"><gpu>%s</gpu></pci>`, gpu, links)
			}
			text += "</pci>"
		}
		text += "</pci></cpu>"
	}
	return text + "</system>"
}

var (
	nvswitchBox = boxOf(`<nvlink target="fffffff:ffff:ff" count="12" tclass="0x068000"/>`, [][]int{{0, 1}}, [][]int{{2, 3}})
	pcieBox     = boxOf("", [][]int{{0, 3}, {1, 2}})
	twoSockets  = boxOf("", [][]int{{0, 3}}, [][]int{{1, 2}})
)

// connectBox returns the ranks, and their log so far.
func connectBox(t *testing.T, box string, reach cuda.Reach, hosts []int, gpus []byte, threads ...int) ([]gpuRank, func() string) {
	file, log := filepath.Join(t.TempDir(), "box.xml"), filepath.Join(t.TempDir(), "log")
	if err := os.WriteFile(file, []byte(box), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("NCCL_TOPO_FILE", file)
	t.Setenv("NCCL_DEBUG", "TRACE")
	t.Setenv("NCCL_DEBUG_FILE", log)
	gpuRanks := connectGPUs(t, hosts, gpus, threads...)
	for _, c := range gpuRanks {
		c.Reaches, c.BusID, c.Multiprocessors = reach, fmt.Sprintf("00FF:%02X:00.0", c.UUID), 8
	}
	return gpuRanks, func() string {
		text, _ := os.ReadFile(log) // if it is missing, so is what the test looks for
		return string(text)
	}
}

func tryCollectives(t *testing.T, gpuRanks []gpuRank) {
	rng := rand.New(rand.NewPCG(4, 6))
	for i := range 6 {
		tr := randomTrial(rng, len(gpuRanks), 64<<10)
		eachGPURank(t, gpuRanks, func(c gpuRank) error {
			made, memory, check := tr.lay(c.Rank())
			return errors.Join(c.moveToGPU(made, memory, i%2 == 0), check())
		})
	}
}

func TestJobsTakeTheExpectedRoutes(t *testing.T) {
	const inPeer, inHost = `path="peer memory"`, `path="host memory"`
	oneHost, inRows, own := []int{0, 0, 0, 0}, []int{0, 0, 1, 1}, []byte{0, 1, 2, 3}
	for name, job := range map[string]struct {
		box, setting string
		reach        cuda.Reach
		hosts        []int
		gpus         []byte
		log          []string
	}{
		"NVSwitch":               {nvswitchBox, "", cuda.ByNVLink, oneHost, own, []string{inPeer, "ring 1: [0 1 2 3]", "peer=NVL", "LL128=true"}},
		"NVLink by the driver":   {twoSockets, "", cuda.ByNVLink, oneHost, own, []string{inPeer, "ring 1: ", "peer=NVL", "LL128=false"}},
		"each sees only its own": {nvswitchBox, "", cuda.Hidden, oneHost, own, []string{inPeer, "peer=NVL", "LL128=true"}},
		"PCIe":                   {pcieBox, "NCCL_PROTO=LL128", cuda.ByBus, oneHost, own, []string{inPeer, "ring 0: [0 3 1 2]", "peer=PXB", "protocol=LL "}},
		"PCIe, too far":          {pcieBox, "NCCL_P2P_LEVEL=PIX", cuda.ByBus, oneHost, own, []string{inHost, "is PXB, and NCCL_P2P_LEVEL is PIX", "3 in peer memory"}},
		"two sockets":            {twoSockets, "", cuda.ByBus, oneHost, own, []string{inHost, "is SYS, and NCCL_P2P_LEVEL is PXB", "3 in peer memory"}},
		"two sockets, allowed":   {twoSockets, "NCCL_P2P_LEVEL=SYS", cuda.ByBus, oneHost, own, []string{inPeer, "peer=SYS", "LL128=false"}},
		"no peer access":         {pcieBox, "", cuda.NoReach, oneHost, own, []string{inHost, "has no access"}},
		"NVLink that is denied":  {nvswitchBox, "", cuda.NoReach, oneHost, own, []string{inHost, "WARN CUDA calls between some ranks go through host memory"}},
		"disabled":               {nvswitchBox, "NCCL_P2P_DISABLE=1", cuda.ByNVLink, oneHost, own, []string{inHost}},
		"some share a GPU":       {nvswitchBox, "", cuda.ByNVLink, oneHost, []byte{0, 1, 1, 2}, []string{inPeer}},
		"all share one, forced":  {nvswitchBox, "GOCCL_PEER_KERNELS=1", cuda.ByNVLink, oneHost, []byte{1, 1, 1, 1}, []string{inPeer}},
		"two hosts":              {nvswitchBox, "", cuda.ByNVLink, inRows, own, []string{"path=proxy", "1 in peer memory", "PXN=true"}},
		"two hosts, no PXN":      {nvswitchBox, "NCCL_PXN_DISABLE=1", cuda.ByNVLink, inRows, own, []string{"path=proxy", "PXN=false"}},
		"two hosts of PCIe":      {pcieBox, "", cuda.ByBus, inRows, own, []string{"path=proxy", "PXN=false"}},
		"two hosts, interleaved": {nvswitchBox, "", cuda.ByNVLink, []int{0, 1, 0, 1}, own, []string{"path=proxy", "2 in peer memory"}},
	} {
		t.Run(name, func(t *testing.T) {
			if variable, value, ok := strings.Cut(job.setting, "="); ok {
				t.Setenv(variable, value)
			}
			gpuRanks, log := connectBox(t, job.box, job.reach, job.hosts, job.gpus)
			tryCollectives(t, gpuRanks)
			for _, want := range job.log {
				if !strings.Contains(log(), want) {
					t.Errorf("%q is missing from:\n%s", want, log())
				}
			}
		})
	}
}

func TestAPipelineThatStartsWithMessagesUsesPeerMemory(t *testing.T) {
	gpuRanks, log := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0, 0}, []byte{0, 1, 2})
	eachGPURank(t, gpuRanks, func(c gpuRank) (err error) {
		time.Sleep(time.Duration(c.Rank()) * 10 * time.Millisecond)
		data, buffer := c.ints(10_000, int32(7-c.Rank()))
		if c.Rank() > 0 {
			err = c.Comm.Do(ctx, c.on(receive(buffer, c.Rank()-1, 0)))
		}
		if c.Rank() < 2 && err == nil {
			err = c.Comm.Do(ctx, c.on(send(buffer, c.Rank()+1, 0)))
		}
		return errors.Join(err, c.wantAll(data, 7))
	})
	if strings.Count(log(), "in peer memory") != 4 {
		t.Errorf("it took the wrong path:\n%s", log())
	}
}

// Round the ring 0 3 1 2, the two large values meet first. In the order of ranks, they would swallow the small one.
func TestARingFollowsItsRoute(t *testing.T) {
	forceAlgorithm(t, "ring")
	gpuRanks, _ := connectBox(t, pcieBox, cuda.ByBus, []int{0, 0, 0, 0}, []byte{0, 1, 2, 3})
	eachGPURank(t, gpuRanks, func(c gpuRank) error {
		value := (*float32)(unsafe.Pointer(&c.Malloc(4, true)[0]))
		*value = []float32{0, 1e8, 1, -1e8}[c.Rank()]
		err := c.Comm.Do(ctx, c.on(sum(CUDAMemory(unsafe.Pointer(value), 1, Float32))))
		c.Finish(c.stream)
		if *value != 1 {
			t.Errorf("rank %d has %v", c.Rank(), *value)
		}
		return err
	})
	for kind := AllReduce; kind <= ReduceScatter; kind++ {
		tr := &trial{kind: kind, typ: Int32, root: 2}
		tr.fill(rand.New(rand.NewPCG(1, 1)), 4, []int{999, 999, 999, 999})
		eachGPURank(t, gpuRanks, func(c gpuRank) error {
			made, memory, check := tr.lay(c.Rank())
			return errors.Join(c.moveToGPU(made, memory, false), check())
		})
	}
}

func TestAFailedSelfTestFallsBackToHostMemory(t *testing.T) {
	gpuRanks, log := connectBox(t, pcieBox, cuda.ByBus, []int{0, 0, 0}, []byte{0, 1, 2})
	gpuRanks[1].LosesStores = true
	tryCollectives(t, gpuRanks)
	if !strings.Contains(log(), "WARN CUDA calls between some ranks go through host memory, which is slower than their GPUs allow: the self-test") {
		t.Errorf("it did not fall back with a warning:\n%s", log())
	}
}

func TestALostRankFailsAKernelThatWaitsForIt(t *testing.T) {
	gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0}, []byte{0, 1})
	c := warmed(t, gpuRanks, 1000)[0]
	_, buffer := c.ints(1000, 1)
	if err := c.Comm.Do(ctx, c.on(sum(buffer))); err != nil || c.Idle(c.stream) {
		t.Fatal("the call ended by itself: ", err)
	}
	gpuRanks[1].Abort()
	wantError(t, c.heldFailure(), ErrRankLost, "rank 1 (host", "memory=cuda")
}

func TestDestroyFindsAPeerThatNeverTookABroadcast(t *testing.T) {
	gpuRanks, _ := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0}, []byte{0, 1})
	tryCollectives(t, gpuRanks)
	root := gpuRanks[0]
	_, buffer := root.ints(10, 1)
	err := root.Comm.Do(ctx, root.on(broadcast(buffer, 0)))
	root.Finish(root.stream)
	if errors.Join(err, gpuRanks[1].Destroy()) != nil {
		t.Fatal("it failed too soon: ", err)
	}
	wantError(t, root.Destroy(), ErrMismatch, "rank 1: destroyed the communicator without making that call", "Broadcast")
}

func TestInfoLogsEachScheduleAndProtocolOnce(t *testing.T) {
	t.Setenv("NCCL_ALGO", "direct")
	t.Setenv("NCCL_PROTO", "LL")
	gpuRanks, log := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0}, []byte{0, 1})
	for range 3 {
		eachGPURank(t, gpuRanks, func(c gpuRank) error {
			data, buffer := c.ints(1000, 1)
			return errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), c.wantAll(data, 2))
		})
	}
	if lines := regexp.MustCompile(`INFO.*AllReduce.*algorithm=direct.*protocol=LL\b`).FindAllString(log(), -1); len(lines) != 2 {
		t.Errorf("want a line from each rank:\n%s", log())
	}
}

func TestAConfigBoundsTheChannels(t *testing.T) {
	gpuRanks, log := connectBox(t, nvswitchBox, cuda.ByNVLink, []int{0, 0}, []byte{0, 1})
	eachGPURank(t, gpuRanks, func(c gpuRank) (err error) {
		if c.Comm, err = c.Subgroup(ctx, []int{0, 1}, Config{MinChannels: 7, MaxChannels: 6 - c.Rank()}); err != nil {
			return err
		}
		data, buffer := c.ints(1000, 1)
		return errors.Join(c.Comm.Do(ctx, c.on(sum(buffer))), c.wantAll(data, 2), c.Destroy())
	})
	if strings.Count(log(), "channels=5") != 4 { // each rank's start, and its launch
		t.Errorf("the bounds were not kept:\n%s", log())
	}
}
