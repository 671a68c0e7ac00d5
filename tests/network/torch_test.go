package network_test

import (
	"fmt"
	"os"
	"testing"

	"goccl/internal/netns"
)

func TestDDPAcrossHostsEndsWithTheWeightsOfOneHost(t *testing.T) {
	python := os.Getenv("GOCCL_TEST_PYTHON")
	if python == "" {
		t.Skip("GOCCL_TEST_PYTHON names no interpreter; `make test` sets it")
	}
	h := simulate(t, netns.Config{Hosts: 2})
	train := func(hosts []*netns.Host, methods ...string) string {
		var nodes []*process
		for node, host := range hosts {
			nodes = append(nodes, launch(t, host, []string{"OMP_NUM_THREADS=1", "GOCCL_TOKEN=x"}, python, "-m", "torch.distributed.run",
				fmt.Sprint("--nnodes=", len(hosts)), fmt.Sprint("--node-rank=", node), fmt.Sprint("--nproc-per-node=", 4/len(hosts)),
				fmt.Sprint("--master-addr=", h[0].IPv4), "--master-port=29500", "testdata/train.py", methods[node]))
		}
		weights := nodes[0].expect(t, "weights")
		for _, node := range nodes {
			for range node.lines {
			}
			if err := node.Wait(); err != nil {
				t.Fatalf("%v\n%s", err, &node.log)
			}
		}
		return weights
	}
	serve(t, h[0], "0.0.0.0:7000", "GOCCL_TOKEN=x")
	// Its own host finds the server on loopback, as it would by its name on Debian.
	one, two := train(h[:1], "env://"), train(h, "goccl://127.0.1.1:7000/ddp", fmt.Sprintf("goccl://%v:7000/ddp", h[0].IPv4))
	t.Logf("one host: %s; two: %s", one, two)
	if one != two {
		t.Error("the weights differ")
	}
}
