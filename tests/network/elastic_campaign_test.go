package network_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"goccl/internal/netns"
)

var (
	elasticFaults = flag.Int("elastic-faults", 0, "how many TestElasticCampaign injects")
	elasticSeed   = flag.Uint64("elastic-seed", 1, "its seed")
	elasticModel  = flag.String("elastic-model", "small", "small, or distilgpt2 through the Trainer")
	elasticDevice = flag.String("elastic-device", "cpu", "cpu or cuda")
)

// campaign is what the hosts of testdata/elastic.py have said.
type campaign struct {
	*testing.T
	mu      sync.Mutex
	pids    map[int]int    // by host
	digests map[int]string // by step
	commits map[int]int    // by host
}

func (c *campaign) hear(host int, line string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	words := append(strings.Fields(line), "", "")
	switch number, _ := strconv.Atoi(words[1]); words[0] {
	case "started":
		c.pids[host] = number
	case "exited":
		delete(c.pids, host)
		if !slices.Contains([]int{0, -int(syscall.SIGKILL), -int(syscall.SIGTERM)}, number) {
			c.Errorf("the worker of host %d has failed", host)
		}
	case "step":
		if known := c.digests[number]; known != "" && known != words[2] {
			c.Errorf("host %d has other weights after step %d", host, number)
		}
		c.digests[number] = words[2]
		c.commits[host]++
	}
}

// signal reports whether the host had a worker.
func (c *campaign) signal(host int, s syscall.Signal) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.pids[host] != 0 && syscall.Kill(c.pids[host], s) == nil
}

// awaitCommits waits until so many hosts have committed another step.
func (c *campaign) awaitCommits(hosts int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.commits)
	for deadline := time.Now().Add(hangTimeout); len(c.commits) < hosts; {
		if time.Now().After(deadline) || c.Failed() {
			c.Fatalf("only these hosts commit steps: %v", c.commits)
		}
		c.mu.Unlock()
		time.Sleep(10 * time.Millisecond)
		c.mu.Lock()
	}
}

func TestElasticCampaign(t *testing.T) {
	if *elasticFaults == 0 {
		t.Skip("`make chaos-elastic` runs it")
	}
	workers := map[bool]int{true: 4, false: 3}[*elasticModel == "small"]
	h, directory, chance := simulate(t, netns.Config{Hosts: workers + 1}), t.TempDir(), rand.New(rand.NewPCG(*elasticSeed, 0))
	server, _ := serve(t, h[workers], "0.0.0.0:7000", token)
	c := &campaign{T: t, pids: map[int]int{}, digests: map[int]string{}, commits: map[int]int{}}
	start := func(host int, job string, more ...string) *process {
		env := []string{token, "OMP_NUM_THREADS=1", "HF_HUB_OFFLINE=1", "CUBLAS_WORKSPACE_CONFIG=:4096:8"}
		p := launch(t, h[host], env, append([]string{python(t), "testdata/elastic.py", fmt.Sprintf("goccl://%v:7000/%s", h[workers].IPv4, job),
			directory, *elasticModel, *elasticDevice, fmt.Sprint(*elasticSeed, "-", host)}, more...)...)
		t.Cleanup(func() {
			if t.Failed() {
				t.Logf("host %d:\n%s", host, &p.log)
			}
		})
		return p
	}
	var hearing, healing sync.WaitGroup
	for host := range workers {
		p := start(host, "disturbed")
		hearing.Go(func() {
			for line := range p.lines {
				c.hear(host, line)
			}
		})
	}
	c.awaitCommits(workers)

	upTo := func(d time.Duration) time.Duration { return time.Duration(chance.Int64N(int64(d))) }
	// strikeAt has a worker signal itself at a point in its code. Joins are rare, so it brings one about.
	strikeAt := func(point string, host int) bool {
		file := filepath.Join(directory, point)
		must(t, os.WriteFile(file+".new", fmt.Append(nil, int([]syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP}[chance.IntN(2)])), 0o600))
		must(t, os.Rename(file+".new", file))
		if point == "join" || point == "load" {
			c.signal(host, syscall.SIGTERM)
		}
		for deadline := time.Now().Add(15 * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
			if _, err := os.Stat(file); err != nil {
				return true
			}
		}
		return os.Remove(file) != nil
	}
	kinds := []string{"kill", "kill", "kill", "term", "stop", "stop", "cut", "cut", "join", "load", "commit", "commit", "restart the server"}
	if *elasticModel == "small" { // The Trainer saves too seldom.
		kinds = append(kinds, "checkpoint", "checkpoint", "kill all")
	}
	landed := map[string]int{}
	for faults := 0; faults < *elasticFaults; time.Sleep(upTo(time.Second)) {
		kind, host, lands := kinds[chance.IntN(len(kinds))], chance.IntN(workers), true
		switch kind {
		case "kill", "term", "stop":
			lands = c.signal(host, map[string]syscall.Signal{"kill": syscall.SIGKILL, "term": syscall.SIGTERM, "stop": syscall.SIGSTOP}[kind])
		case "kill all":
			for host := range workers {
				c.signal(host, syscall.SIGKILL)
			}
		case "cut":
			must(t, h[host].Cut())
			outage := upTo(8 * time.Second)
			healing.Go(func() {
				time.Sleep(outage)
				if err := h[host].Restore(); err != nil {
					t.Error(err)
				}
			})
		case "restart the server":
			_ = server.Process.Kill()
			server.finish()
			time.Sleep(upTo(2 * time.Second))
			server, _ = serve(t, h[workers], "0.0.0.0:7000", token)
		default:
			lands = strikeAt(kind, host)
		}
		if lands {
			faults++
			landed[kind]++
		}
		if chance.IntN(2) == 0 { // Otherwise the next fault may come during the recovery.
			c.awaitCommits(1)
		}
	}
	healing.Wait()
	c.awaitCommits(workers)
	c.awaitCommits(workers)

	must(t, os.WriteFile(filepath.Join(directory, "end"), nil, 0o600))
	for host := range workers {
		c.signal(host, syscall.SIGKILL)
	}
	hearing.Wait()
	steps := slices.Max(slices.Collect(maps.Keys(c.digests)))
	alone, digest := start(0, "undisturbed", strconv.Itoa(steps)), ""
	for step := 1; step <= steps; step++ {
		digest = alone.expect(t, fmt.Sprint("step ", step, " "))
		if got := c.digests[step]; got != "" && got != digest {
			t.Fatalf("after step %d the weights are %s, and those of one undisturbed worker are %s", step, got, digest)
		}
	}
	t.Logf("%d steps through %v, to the weights %s of one undisturbed worker", steps, landed, digest)
}
