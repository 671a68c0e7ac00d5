package bench

import (
	"github.com/pkg/errors"

	"goccl/internal/netns"
)

// hosts says where a testbed's ranks run. With no network, several hosts differ only in their NCCL_HOSTID.
type hosts struct {
	ranks, count int
	network      *netns.Network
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
	}
	return h, errors.Wrap(err, "simulate the network")
}

func (h hosts) of(rank int) int { return rank / (h.ranks / h.count) }

func (h hosts) namespaces() (namespaces []namespace) {
	if h.network == nil {
		return []namespace{{h.ranks, func(f func() error) error { return f() }}}
	}
	for _, host := range h.network.Hosts {
		namespaces = append(namespaces, namespace{h.ranks / h.count, host.Do})
	}
	return namespaces
}

func (h hosts) env() []string {
	if h.network == nil {
		return nil
	}
	return []string{"GLOO_SOCKET_IFNAME=" + netns.Interface, "NCCL_SOCKET_IFNAME=" + netns.Interface}
}

func (h hosts) close() {
	if h.network != nil {
		h.network.Close()
	}
}
