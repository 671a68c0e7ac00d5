package chaos_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"goccl/internal/netns"
)

var (
	faults    = flag.Int("faults", 24, "how many scenarios to run")
	firstSeed = flag.Uint64("seed", 1, "the first scenario's")
)

// hangTimeout is far beyond the timeouts that the ranks are given. A rank that takes longer has hung.
const hangTimeout = time.Minute

// adapters is nil unless every scenario runs over RDMA.
var adapters interface {
	reshape(s *scenario, r *rand.Rand)
	settings(s *scenario, rank int) []string
	// prepare returns how to cut the victim's cable, and what to check once the ranks have ended.
	prepare(t *testing.T, s *scenario) (cut func() error, check func([]*process, []*outcome))
}

func TestMain(m *testing.M) {
	var (
		role   string
		number uint64
		rank   int
	)
	if _, err := fmt.Sscan(os.Getenv("GOCCL_TEST_ROLE"), &role, &number, &rank); err == nil {
		if err := map[string]func(uint64, int) error{"play": runScenario, "lose": loseRank, "soak": soak, "reduce": runServer}[role](number, rank); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	if status, ran := netns.Rerun(context.Background()); ran {
		os.Exit(status)
	}
	m.Run()
}

type process struct {
	*exec.Cmd
	input  io.Writer
	output *bufio.Scanner
	log    bytes.Buffer // may be read after Wait
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// launch starts ranks, each in a process group of its own, and passes rank 0's unique id to all of them. prepare may
// change a rank's command, or start it itself.
func launch(t testing.TB, role string, number uint64, size int, prepare func(rank int, c *exec.Cmd) error) (all []*process) {
	self, err := os.Executable()
	must(t, err)
	for rank := range size {
		p := &process{Cmd: exec.Command(self)}
		p.Env = append(os.Environ(), fmt.Sprint("GOCCL_TEST_ROLE=", role, " ", number, " ", rank), "GORACE=atexit_sleep_ms=0")
		p.Stderr, p.SysProcAttr = &p.log, &syscall.SysProcAttr{Setpgid: true}
		p.input, err = p.StdinPipe()
		must(t, err)
		output, err := p.StdoutPipe()
		must(t, err)
		p.output = bufio.NewScanner(output)
		if prepare != nil {
			must(t, prepare(rank, p.Cmd))
		}
		if p.Process == nil {
			must(t, p.Start())
		}
		t.Cleanup(p.end)
		all = append(all, p)
	}
	for _, p := range all {
		p.output.Scan()
	}
	for _, p := range all {
		fmt.Fprintln(p.input, all[0].output.Text())
	}
	return all
}

func (p *process) end() {
	_ = p.Process.Kill()
	_ = p.Wait()
}

func TestCampaign(t *testing.T) {
	var mu sync.Mutex
	counts := map[string]int{}
	t.Run("seeds", func(t *testing.T) {
		for seed := range uint64(*faults) {
			s := newScenario(*firstSeed + seed)
			t.Run(fmt.Sprint(s.seed), func(t *testing.T) {
				t.Parallel()
				sawError, faulted := s.run(t)
				mu.Lock()
				defer mu.Unlock()
				counts[s.fault]++
				if sawError {
					counts["seen by a survivor"]++
				}
				if s.checksNothing() {
					counts["checked nothing"]++
				}
				if s.compresses {
					counts["with compression"]++
				}
				if s.servers > 0 {
					counts["with reducing servers"]++
				}
				if s.landed.Load() {
					counts[landed]++
				}
				if faulted {
					counts["checked nothing, and was stopped by a fault"]++
				}
			})
		}
	})
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		t.Log(name, counts[name])
	}
	checkFaultsLanded(t, counts)
}

func (s *scenario) settings(rank int, directory string) []string {
	env := []string{"TMPDIR=" + directory, "HOME=" + directory, "GOCCL_INIT_TIMEOUT=20", "GOCCL_STALL_WARNING=15", fmt.Sprint("NCCL_HOSTID=", s.hosts[rank])}
	if cache, err := os.UserCacheDir(); err == nil { // or the driver would keep its compiled kernels in HOME
		env = append(env, "CUDA_CACHE_PATH="+filepath.Join(cache, "goccl", "chaos"))
	}
	if newStream != nil && s.seed%2 == 0 { // kernels that spin, as those of ranks with a GPU each do
		env = append(env, "GOCCL_PEER_KERNELS=1")
	}
	if newStream != nil && (s.seed%5 == 0 || s.seed%5 == 1 && rank == 0) { // connections in host memory, for all pairs or for some
		env = append(env, "NCCL_P2P_DISABLE=1")
	}
	if s.phase == 0 && !s.isHarmless() { // nothing else ends the wait for a rank that never came
		env = append(env, "GOCCL_INIT_TIMEOUT=3")
	}
	if s.fault == "stop" || s.fault == "cut" {
		env = append(env, "GOCCL_HEARTBEAT_TIMEOUT=1.5", "GOCCL_INIT_TIMEOUT=6")
	}
	if s.compresses {
		env = append(env, "GOCCL_COMPRESSION=on")
	}
	if adapters != nil {
		return append(env, adapters.settings(s, rank)...)
	}
	return append(env, map[string][]string{
		"no shm": {"NCCL_SHM_DISABLE=1"}, "tls": {"GOCCL_TLS=1"}, "libfabric": {"NCCL_NET=Libfabric", "FI_PROVIDER=tcp", "NCCL_SOCKET_IFNAME=lo"},
	}[s.transport]...)
}

// run reports whether any survivor saw an error, and whether any had its CUDA context faulted.
func (s *scenario) run(t *testing.T) (sawError, faulted bool) {
	var hosts []*netns.Host
	if s.transport == "namespaces" {
		hosts = s.simulateHosts(t)
	}
	cut := func() error { return s.disturb(hosts[s.hosts[s.victim]]) }
	check := func(_ []*process, outcomes []*outcome) { s.checkUnharmed(t, outcomes) }
	if adapters != nil {
		cut, check = adapters.prepare(t, s)
	}
	servers, reducers := s.startServers(t)
	if s.hitsServers() {
		cut = func() error { return s.hitServers(servers) }
	}
	directory := t.TempDir()
	all := launch(t, "play", s.seed, s.size, func(rank int, c *exec.Cmd) error {
		c.Dir, c.Env = directory, slices.Concat(c.Env, s.settings(rank, directory), reducers)
		if hosts != nil {
			return hosts[s.hosts[rank]].Start(c)
		}
		return nil
	})
	outcomes := make([]*outcome, s.size)
	var survivors, everyone sync.WaitGroup
	for rank, p := range all {
		if rank != s.victim || s.fault != "stop" {
			survivors.Add(1)
		}
		everyone.Go(func() {
			hung := time.AfterFunc(hangTimeout, func() { _ = p.Process.Signal(syscall.SIGQUIT) })
			for p.output.Scan() {
				if p.output.Text() == networkFaultIsDue {
					if err := cut(); err != nil {
						t.Error(err)
					}
				} else if err := json.Unmarshal(p.output.Bytes(), &outcomes[rank]); err != nil {
					t.Errorf("rank %d printed %q", rank, p.output.Text())
				}
			}
			_ = p.Wait()
			inTime := hung.Stop()
			if !inTime {
				t.Errorf("rank %d hung", rank)
			}
			if rank != s.victim || s.fault != "stop" {
				survivors.Done()
			}
		})
	}
	survivors.Wait()
	_ = all[s.victim].Process.Kill()
	everyone.Wait()
	sawError = s.checkOutcomes(t, all, outcomes)
	check(all, outcomes)
	shared, _ := filepath.Glob("/dev/shm/*goccl*")
	if left, _ := os.ReadDir(directory); len(left)+len(shared) > 0 {
		t.Errorf("files are left: %v %v", left, shared)
	}
	if t.Failed() {
		target := map[bool]string{true: "chaos", false: "chaos-gpu"}[newStream == nil]
		if adapters != nil {
			target = "test-rdma RDMA_SUITES=faults"
		}
		t.Logf("%v\nrepeat it with: make %s CHAOS_FAULTS=1 CHAOS_SEED=%d", s, target, s.seed)
		for rank, p := range all {
			t.Logf("rank %d, pid %d: %+v\n%s", rank, p.Process.Pid, outcomes[rank], &p.log)
		}
	}
	return sawError, slices.ContainsFunc(outcomes, func(o *outcome) bool { return o != nil && o.Faulted })
}

func (s *scenario) checkOutcomes(t *testing.T, all []*process, outcomes []*outcome) (sawError bool) {
	// Other scenarios have short heartbeat or init timeouts, which can also expire for a rank that a busy machine has
	// starved. So only in these is it certain which ranks are lost.
	exact := (s.fault == "kill" || s.fault == "abort") && s.phase > 0
	for rank, p := range all {
		o, killed := outcomes[rank], rank == s.second || rank == s.victim && (s.fault == "kill" || s.fault == "stop")
		if status := p.ProcessState.Sys().(syscall.WaitStatus); (o == nil || status != 0) && (!killed || status.Signal() != syscall.SIGKILL) {
			t.Errorf("rank %d ended with %v", rank, p.ProcessState)
		}
		if !errors.Is(syscall.Kill(-p.Process.Pid, 0), syscall.ESRCH) {
			t.Errorf("rank %d left a process", rank)
		}
		if o == nil {
			continue
		}
		if o.Wrong != "" {
			t.Errorf("rank %d has a wrong result: %s", rank, o.Wrong)
		}
		if o.Faulted && !strings.Contains(p.log.String(), "The cause: ") {
			t.Errorf("rank %d's context was faulted, and its log does not say why", rank)
		}
		if rank == s.victim || o.Error == "" || s.checksNothing() {
			continue
		}
		sawError = true
		names := func(victim int) bool {
			return victim >= 0 && strings.Contains(o.Error, fmt.Sprintf("pid %d)", all[victim].Process.Pid))
		}
		if exact && s.fault == "kill" && o.Joined && !names(s.victim) && !names(s.second) {
			t.Errorf("rank %d does not name the first cause", rank)
		}
		if exact && o.Joined && o.Lost != "" && !slices.Contains(o.Recovered, s.victim) {
			t.Errorf("rank %d could not go on", rank)
		}
		for _, other := range o.Recovered {
			if theirs := outcomes[other]; theirs != nil && other != s.second && other != s.victim && rank != s.second &&
				(exact || theirs.Recovered != nil) && !slices.Equal(theirs.Recovered, o.Recovered) {
				t.Errorf("rank %d and rank %d disagree on who is left", rank, other)
			}
		}
	}
	return sawError
}
