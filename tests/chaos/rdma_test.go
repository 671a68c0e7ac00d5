//go:build rdma

package chaos_test

// This file moves the campaign onto the Soft-RoCE adapters of the guest that tests/rdma boots. Host N has the adapter rxeN.
// The control plane stays on loopback, so a fault of a cable hits only the data. Scenarios share the cables, and so must
// run one at a time.

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

type softRoCE struct{}

func init() { adapters = softRoCE{} }

var providers = []string{"verbs;ofi_rxm", "verbs;ofi_rxd"}

func (softRoCE) reshape(s *scenario, r *rand.Rand) {
	s.transport = providers[s.seed%2]
	s.fault = pick(r, "kill", "kill", "kill", "abort", "abort", "stop", "cut", "outage", "loss", "loss")
	if fault := os.Getenv("GOCCL_TEST_FAULT"); fault != "" {
		s.fault = fault
	}
	for rank := range s.hosts {
		s.hosts[rank] = rank % 3
	}
	s.delay *= 20 // about how much slower the guest is
	if s.fault == "outage" {
		s.phase = max(s.phase, 1) // an outage while the ranks join may rightly send them to TCP
	}
}

func (softRoCE) settings(s *scenario, rank int) []string {
	env := []string{"FI_PROVIDER=" + s.transport, fmt.Sprint("NCCL_IB_HCA==rxe", s.hosts[rank]), "NCCL_SOCKET_IFNAME=lo", "NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=NET"}
	if s.transport != providers[0] { // which goccl must choose unasked
		env = append(env, "NCCL_NET=Libfabric")
	}
	if s.fault == "stop" || s.fault == "cut" {
		env = append(env, "GOCCL_HEARTBEAT_TIMEOUT=4")
	}
	if s.phase == 0 && !s.isHarmless() {
		return append(env, "GOCCL_INIT_TIMEOUT=8")
	}
	return append(env, "GOCCL_INIT_TIMEOUT=30")
}

// impair sets what netem does to the packets of a host's cable, in both directions.
func impair(host int, how string) error {
	tc := exec.Command("tc", "-batch", "-")
	tc.Stdin = strings.NewReader(fmt.Sprintf("qdisc replace dev cable%d root netem %s\nqdisc replace dev port%[1]d root netem %[2]s\n", host, how))
	if output, err := tc.CombinedOutput(); err != nil {
		return fmt.Errorf("tc: %w: %s", err, output)
	}
	return nil
}

const sound = "loss 0% delay 0ms duplicate 0%"

// packetsReceived adds up the adapters' own counters.
func packetsReceived(t *testing.T) (total int) {
	for host := range 3 {
		text, err := os.ReadFile(fmt.Sprintf("/sys/class/infiniband/rxe%d/ports/1/hw_counters/rcvd_pkts", host))
		must(t, err)
		count, err := strconv.Atoi(strings.TrimSpace(string(text)))
		must(t, err)
		total += count
	}
	return total
}

func (softRoCE) prepare(t *testing.T, s *scenario) (cut func() error, check func([]*process, []*outcome)) {
	host, before := s.hosts[s.victim], packetsReceived(t)
	var cutting sync.WaitGroup
	if s.fault == "loss" {
		must(t, impair(host, "loss 1% duplicate 1%"))
	}
	cut = func() error {
		if s.fault != "cut" && s.fault != "outage" {
			return nil
		}
		cutting.Go(func() {
			err := impair(host, "loss 100%")
			if s.fault == "outage" {
				time.Sleep(500 * time.Millisecond)
				err = errors.Join(err, impair(host, sound))
			}
			if err != nil {
				t.Error(err)
			}
		})
		return nil
	}
	return cut, func(all []*process, outcomes []*outcome) {
		cutting.Wait()
		if s.fault == "loss" || s.fault == "cut" {
			must(t, impair(host, sound))
		}
		packets := packetsReceived(t) - before
		t.Logf("%s over %s: %d ranks, %d packets", s.fault, s.transport, s.size, packets)
		s.checkAdapters(t, all, outcomes, packets)
	}
}

// checkAdapters fails a scenario that did without RDMA, or in which a harmless fault did harm.
func (s *scenario) checkAdapters(t *testing.T, all []*process, outcomes []*outcome, packets int) {
	s.checkUnharmed(t, outcomes)
	for rank, o := range outcomes {
		if o == nil || !o.Joined || s.fault == "cut" || s.fault == "stop" && s.phase == 0 { // these may rightly go on over TCP
			continue
		}
		log := all[rank].log.String()
		if !strings.Contains(log, s.transport+" on rxe") || packets == 0 || o.Error == "" && strings.Contains(log, "using TCP") {
			t.Errorf("rank %d did not use its adapter", rank)
		}
	}
}
