package chaos_test

// This file adds compression, quantized sums and reducing servers to a scenario.

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"goccl/core"
	"goccl/core/server"
)

func (s *scenario) hitsServers() bool { return strings.HasSuffix(s.fault, " server") }

func (s *scenario) sendFewerBytes(r *rand.Rand) {
	s.compresses = s.transport != "shm" && r.IntN(2) == 0
	if os.Getenv("GOCCL_TEST_FAULT") == "" && r.IntN(8) == 0 {
		s.fault = pick(r, "kill server", "kill server", "stop server")
	}
	if s.hitsServers() {
		s.transport, s.hosts[1], s.second = pick(r, "tcp", "tls"), 1, -1
	}
	if s.hitsServers() || slices.Contains([]string{"tcp", "tls"}, s.transport) && r.IntN(2) == 0 {
		s.servers = 1 + r.IntN(3)
	}
	for i := range s.steps {
		switch st := &s.steps[i]; {
		case s.servers > 0 && r.IntN(3) > 0:
			st.kind, st.count = core.AllReduce, st.count+r.IntN(300_000)
		case (st.kind == core.AllReduce || st.kind == core.ReduceScatter) && r.IntN(2) == 0:
			st.bits = pick(r, 8, 4)
		}
	}
}

func runServer(uint64, int) error {
	return server.Run(context.Background(), "127.0.0.1:0", func(at net.Addr) { fmt.Println(at) }, server.Reduce)
}

// startServers also returns the settings with which the ranks use them.
func (s *scenario) startServers(t *testing.T) (servers []*process, env []string) {
	if s.servers == 0 {
		return nil, nil
	}
	servers = launch(t, "reduce", 0, s.servers, nil)
	var addresses []string
	for _, p := range servers {
		addresses = append(addresses, p.output.Text())
	}
	return servers, []string{"GOCCL_REDUCERS=" + strings.Join(addresses, ","), "NCCL_ALGO=allreduce:CollNetDirect"}
}

// hitServers takes some of them or all, one after another, so that one may fail while the ranks recover from the last.
func (s *scenario) hitServers(servers []*process) (err error) {
	r, signal := rand.New(rand.NewPCG(s.seed, 2)), syscall.SIGKILL
	if s.fault == "stop server" {
		signal = syscall.SIGSTOP
	}
	for _, p := range servers[:1+r.IntN(len(servers))] {
		err = errors.Join(err, p.Process.Signal(signal))
		time.Sleep(time.Duration(logUniform(r, 50_000)) * time.Microsecond)
	}
	return err
}
