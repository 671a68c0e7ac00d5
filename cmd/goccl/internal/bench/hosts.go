package bench

import (
	"slices"
	"strings"

	"github.com/pkg/errors"

	"goccl/internal/netns"
)

// hosts says where a testbed's ranks run. With no network, several hosts differ only in their NCCL_HOSTID.
type hosts struct {
	ranks, count int
	network      *netns.Network
	fastest      int // of each host's cables
}

// A namespace is a network namespace that holds some of the ranks. do runs a function inside it.
type namespace struct {
	ranks int
	do    func(func() error) error
}

func (s *sweep) checkHosts() error {
	for _, ranks := range s.Ranks {
		if s.Hosts < 1 || ranks%s.Hosts != 0 {
			return errors.Errorf("--hosts %d: want a divisor of the number of ranks, %d", s.Hosts, ranks)
		}
	}
	return nil
}

func (s *sweep) newHosts(ranks int) (h hosts, err error) {
	h.ranks, h.count = ranks, s.Hosts
	if s.network != nil {
		h.network, err = netns.New(*s.network)
		if cables := s.network.Cables; len(cables) > 0 {
			h.fastest = slices.Index(cables, slices.Max(cables))
		}
	}
	return h, errors.Wrap(err, "simulate the network")
}

func (h hosts) of(rank int) int { return rank / (h.ranks / h.count) }

func (h hosts) namespaces() (namespaces []namespace) {
	if h.network == nil {
		return []namespace{{h.ranks, func(f func() error) error { return f() }}}
	}
	for _, host := range h.network.Hosts[:h.count] {
		namespaces = append(namespaces, namespace{h.ranks / h.count, host.Do})
	}
	return namespaces
}

// env offers every cable to goccl and NCCL. Gloo sends each call over only one of those it is given, so it gets the fastest.
// The user's own choice would be of this machine's interfaces, which the simulated hosts lack.
func (h hosts) env() []string {
	if h.network == nil {
		return nil
	}
	var names []string
	for _, cable := range h.network.Hosts[0].Cables {
		names = append(names, cable.Interface)
	}
	return []string{"GLOO_SOCKET_IFNAME=" + names[h.fastest], "NCCL_SOCKET_IFNAME=" + strings.Join(names, ",")}
}

// sent reads the counters of the interfaces of each host that has ranks. It returns nil on loopback.
func (h hosts) sent() (bytes []int64) {
	for host := 0; h.network != nil && host < h.count; host++ {
		bytes = append(bytes, 0)
		for _, cable := range h.network.Hosts[host].Cables {
			sent, _, _ := cable.Bytes() // It fails only once the network is closed.
			bytes[host] += sent
		}
	}
	return bytes
}

func (h hosts) close() {
	if h.network != nil {
		h.network.Close()
	}
}
