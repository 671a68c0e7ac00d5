package network_test

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"goccl/internal/netns"
)

var leastResets = flag.Int64("resets", 10, "the least that TestTrainingThroughResetsAndFlips suffers, with a tenth as many flips")

// training is a run of testdata/train.py.
type training struct {
	hosts   []*netns.Host
	methods []string // each host's init_method
	steps   int
}

func python(t *testing.T) string {
	path := os.Getenv("GOCCL_TEST_PYTHON")
	if path == "" {
		t.Skip("GOCCL_TEST_PYTHON names no interpreter; `make test` sets it")
	}
	return path
}

// start runs the ranks without a launcher, whose own store would need rank 0's host to be reachable.
func (j training) start(t *testing.T, env ...string) (all []*process) {
	for rank, host := range j.hosts {
		own := []string{"OMP_NUM_THREADS=1", token, fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", len(j.hosts))}
		all = append(all, launch(t, host, append(own, env...), python(t), "testdata/train.py", j.methods[0], fmt.Sprint(j.steps)))
	}
	for _, p := range all {
		p.expect(t, "joined")
	}
	return all
}

// startWithTorchrun spreads four ranks over the hosts.
func (j training) startWithTorchrun(t *testing.T) (nodes []*process) {
	for node, host := range j.hosts {
		nodes = append(nodes, launch(t, host, []string{"OMP_NUM_THREADS=1", token}, python(t), "-m", "torch.distributed.run",
			fmt.Sprint("--nnodes=", len(j.hosts)), fmt.Sprint("--node-rank=", node), fmt.Sprint("--nproc-per-node=", 4/len(j.hosts)),
			fmt.Sprint("--master-addr=", j.hosts[0].IPv4), "--master-port=29500", "testdata/train.py", j.methods[node], fmt.Sprint(j.steps)))
	}
	return nodes
}

// weightsOf waits for a training's processes to end well, and returns the digest of its weights.
func weightsOf(t *testing.T, all []*process) (digest string) {
	t.Helper()
	for _, p := range all {
		text, status := p.finish()
		if status != 0 {
			t.Fatalf("status %d\n%s", status, &p.log)
		}
		if _, rest, found := strings.Cut(text, "weights "); found {
			digest = rest
		}
	}
	if digest == "" {
		t.Fatal("no weights were printed")
	}
	return digest
}

func TestDDPAcrossHostsEndsWithTheWeightsOfOneHost(t *testing.T) {
	h := simulate(t, netns.Config{Hosts: 2})
	serve(t, h[0], "0.0.0.0:7000", token)
	// Its own host finds the server on loopback, as it would by its name on Debian.
	methods := []string{"goccl://127.0.1.1:7000/ddp", fmt.Sprintf("goccl://%v:7000/ddp", h[0].IPv4)}
	one := weightsOf(t, training{h[:1], []string{"env://"}, 50}.startWithTorchrun(t))
	if two := weightsOf(t, training{h, methods, 50}.startWithTorchrun(t)); one != two {
		t.Error("the weights differ")
	}
}

// Rank 0 has torch's store, so in the first job the store must be reached through the ranks' own link, and in the second through the relay.
func TestRanksBehindNATTrainToTheSameWeights(t *testing.T) {
	h := simulate(t, netns.Config{Hosts: 3, NAT: behindNAT(0, 1)})
	serve(t, h[2], "0.0.0.0:7000", token)
	method := []string{fmt.Sprintf("goccl://%v:7000/ddp", h[2].IPv4)}
	one := weightsOf(t, training{[]*netns.Host{h[0], h[2]}, method, 50}.start(t))
	if both := weightsOf(t, training{h[:2], method, 50}.start(t)); one != both {
		t.Error("the weights differ")
	}
}

// `make test-resets` runs it at full size.
func TestTrainingThroughResetsAndFlips(t *testing.T) {
	h := simulate(t, netns.Config{Hosts: 4, Relay: true})
	serve(t, h[3], "0.0.0.0:7000", token)
	j := training{h[:3], []string{fmt.Sprintf("goccl://%v:7000/ddp", h[3].IPv4)}, int(50 + 3**leastResets)}
	all := j.start(t, portRange)
	d := disturb(t, j.hosts, 60*time.Millisecond, func(c netns.Connection) bool { // Nothing resumes the connections of torch's store.
		return slices.ContainsFunc([]uint16{c.Local.Port(), c.Remote.Port()}, func(port uint16) bool { return port == dataPort || port == controlPort })
	})
	disturbed := weightsOf(t, all)
	d.stop()
	t.Logf("%d steps, %d resets and %d flips", j.steps, d.resets.Load(), d.flips.Load())
	if d.resets.Load() < *leastResets || d.flips.Load() < *leastResets/10 {
		t.Error("there were too few faults")
	}
	j.hosts = slices.Repeat(h[3:], 3)
	if weightsOf(t, j.start(t)) != disturbed {
		t.Error("the weights differ from those of one host")
	}
}
