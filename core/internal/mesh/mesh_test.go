package mesh

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/internal/handshake"
	"goccl/transport"
)

// placement is a communicator's ranks, with the name of each one's host.
type placement struct {
	Ranks // a method that the tests do not expect panics
	hosts []string
}

func (p placement) Describe(rank int) string { return fmt.Sprint("rank ", rank) }
func (p placement) HostID(rank int) string   { return p.hosts[rank] }

func (placement) UntilGone(ctx context.Context, _ int) (context.Context, context.CancelFunc) {
	return context.WithCancel(ctx)
}

// pretendNetwork makes links that carry nothing.
type pretendNetwork struct {
	transport.Network
	name string
}

type pretendLink struct {
	transport.Remote
	network string
}

func (n pretendNetwork) Address() []byte             { return []byte(n.name) }
func (pretendNetwork) Speed() float64                { return 1e9 }
func (pretendNetwork) Admit(handshake.Secret) func() { return func() {} }
func (pretendNetwork) Close()                        {}
func (pretendLink) Close()                           {}

func (pretendNetwork) Connect(address []byte, _ handshake.Name) (transport.Remote, error) {
	return pretendLink{network: string(address)}, nil
}

// pretendKind is the one line of wiring that a network needs.
func pretendKind(name string, works bool) networkKind {
	return networkKind{name: name, open: func(transport.Doorbell, *options) (network, error) {
		if !works {
			return nil, errors.New("no cable")
		}
		return pretendNetwork{name: name}, nil
	}}
}

type connection struct {
	*Mesh
	cluster plan.Cluster
	err     error
}

// connectAll gives each rank a Machine of its own. adjust may change that, and its settings.
func connectAll(t *testing.T, hosts []string, adjust func(rank int, mc *Machine, s *config.Settings)) []connection {
	all, peers := make([]connection, len(hosts)), make([]PeerInfo, len(hosts))
	for rank := range hosts {
		settings, err := config.Load()
		if err != nil {
			t.Fatal(err)
		}
		mc := NewMachine(Hardware{HasAdapters: func() bool { return false }})
		adjust(rank, mc, &settings)
		m, err := mc.Open(Params{Rank: rank, Secret: handshake.Secret{1}, SharedBytes: 4096, Settings: &settings, Log: zap.NewNop()})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() {
			m.EndStartUp()
			m.Close()
		})
		all[rank].Mesh = m
		peers[rank], _ = DecodePeerInfo(m.PeerInfo(CommInfo{}))
	}
	var connecting sync.WaitGroup
	for rank := range all {
		c := &all[rank]
		connecting.Go(func() { c.cluster, c.err = c.Connect(t.Context(), placement{hosts: hosts}, peers) })
	}
	connecting.Wait()
	return all
}

func TestRanksShareMemoryOnlyInsideADomain(t *testing.T) {
	want := []int32{0, 1, 0, 2, 1}
	for rank, c := range connectAll(t, []string{"a", "b", "a", "a", "b"}, func(rank int, _ *Machine, s *config.Settings) {
		s.NoSharedMemory = rank == 3
	}) {
		if c.err != nil || !slices.Equal(c.cluster.Hosts, want) {
			t.Fatalf("rank %d found the domains %v: %v", rank, c.cluster.Hosts, c.err)
		}
		for peer := range want {
			if c.IsRemote(peer) != (want[peer] != want[rank]) {
				t.Errorf("rank %d reaches rank %d over a network: %t", rank, peer, c.IsRemote(peer))
			}
		}
	}
}

func TestTheFirstNetworkThatEveryRankHasIsUsed(t *testing.T) {
	for lacking, want := range map[int]string{-1: "fast", 2: "slow"} {
		for rank, c := range connectAll(t, []string{"a", "b", "c"}, func(rank int, mc *Machine, _ *config.Settings) {
			mc.networks = []networkKind{pretendKind("fast", rank != lacking), pretendKind("slow", true)}
		}) {
			if link, _ := c.links[(rank+1)%3].(pretendLink); c.err != nil || link.network != want {
				t.Errorf("rank %d uses %q, want %q: %v", rank, link.network, want, c.err)
			}
		}
	}
}

func TestARankWithNoNetworkIsNamed(t *testing.T) {
	for _, c := range connectAll(t, []string{"a", "b"}, func(rank int, mc *Machine, _ *config.Settings) {
		mc.networks = []networkKind{pretendKind("only", rank == 0)}
	}) {
		if !errors.Is(c.err, fault.System) || !strings.Contains(c.err.Error(), "rank 1 cannot listen") {
			t.Error(c.err)
		}
	}
}

func TestRanksOfOneDomainGetTheSameMemory(t *testing.T) {
	all := connectAll(t, []string{"a", "a"}, func(int, *Machine, *config.Settings) {})
	var memory [2][]byte
	var sharing sync.WaitGroup
	for rank, c := range all {
		sharing.Go(func() {
			shared, unmap, err := c.ShareMemory(t.Context())
			if err != nil {
				t.Error(err)
				return
			}
			memory[rank] = shared
			t.Cleanup(unmap)
		})
	}
	sharing.Wait()
	memory[0][7] = 42
	if memory[1][7] != 42 {
		t.Error("rank 1 does not see what rank 0 wrote")
	}
}

func TestAPeerInfoOfAnotherVersionIsRefused(t *testing.T) {
	c := connectAll(t, []string{"a"}, func(int, *Machine, *config.Settings) {})[0]
	text := c.PeerInfo(CommInfo{JobRank: 5})
	own, ok := DecodePeerInfo(text)
	if !ok || own.JobRank != 5 || c.checkPeers([]PeerInfo{own, own}) != nil {
		t.Fatalf("its own is not accepted: %+v", own)
	}
	otherProtocol := slices.Clone(text)
	otherProtocol[0]++
	for _, bad := range [][]byte{nil, text[:len(text)-1], otherProtocol} {
		info, _ := DecodePeerInfo(bad)
		if err := c.checkPeers([]PeerInfo{own, info}); !errors.Is(err, fault.Mismatch) {
			t.Errorf("%d bytes gave %v", len(bad), err)
		}
	}
}

func FuzzPeerInfo(f *testing.F) {
	f.Add((&PeerInfo{fixedInfo{Protocol: host.Protocol}, []networkInfo{{}, {address: []byte("abc")}}}).encode())
	f.Fuzz(func(t *testing.T, text []byte) {
		read, ok := DecodePeerInfo(text)
		again, _ := DecodePeerInfo(read.encode())
		if ok && !slices.EqualFunc(again.networks, read.networks, func(a, b networkInfo) bool { return slices.Equal(a.address, b.address) }) {
			t.Errorf("%+v became %+v", read, again)
		}
	})
}
