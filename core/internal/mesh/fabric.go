package mesh

// This file decides whether a communicator uses libfabric. Each step ends with facts that all ranks share, so all decide alike:
//
//  1. The peer infos must show that every rank could use it, and that some pair of ranks would. Only then is it loaded.
//  2. Every rank must open an endpoint, all on one provider.
//  3. Every rank must make a round trip to another host.
//
// If a step fails, the communicator uses TCP and the log says why.

import (
	"context"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/core/internal/launcher"
	"goccl/core/internal/plan"
	"goccl/internal/handshake"
	"goccl/transport"
	"goccl/transport/fabric"
)

// fabricUse is where a rank's hardware and settings allow libfabric.
type fabricUse uint8

const (
	fabricNowhere      fabricUse = iota
	fabricBetweenHosts           // the default, on a host with an RDMA adapter
	fabricAsked                  // by NCCL_NET; also between the containers or users of one host
)

func (mc *Machine) fabricUseOf(s *config.Settings) fabricUse {
	switch {
	case s.Net == config.SocketNet || s.TLS == handshake.EncryptAll: // only goccl's TCP can encrypt
		return fabricNowhere
	case s.Net == config.FabricNet:
		return fabricAsked
	case s.NoRDMA || !mc.hardware.HasAdapters():
		return fabricNowhere
	default:
		return fabricBetweenHosts
	}
}

// roundTripLimit is how long a fabric may take to connect two ranks and carry a frame each way.
const roundTripLimit = 10 * time.Second

// openFabric does not load the library. The first communicator that needs it does.
func openFabric(b transport.Doorbell, o *options) (network, error) {
	if o.fabricUse == fabricNowhere {
		return nil, nil
	}
	return fabric.New(b, o.fabric), nil
}

// connectFabric returns no links, and no error, if the communicator is to use TCP.
func (m *Mesh) connectFabric(ctx context.Context, n openNetwork, l *layout) (remoteLinks, error) {
	peers, problem := m.fabricPeers(l)
	if len(peers) == 0 {
		if problem != "" && l.peers[m.rank].Fabric != fabricNowhere {
			m.WarnOnce("libfabric", "using TCP, since "+problem)
		} else if problem != "" {
			m.log.Named("NET").Info("no RDMA", zap.String("because", problem))
		}
		return remoteLinks{}, nil
	}
	network := n.network.(*fabric.Network) // no rank has fabricNowhere, so all have opened it
	notes, ok, err := m.shareFabricNotes(ctx, "opening of libfabric", m.startFabric(network, l))
	if !ok {
		return remoteLinks{}, err
	}
	links, trial := m.tryFabric(ctx, network, peers, notes, l.domains)
	_, ok, err = m.shareFabricNotes(ctx, "trial of libfabric", trial)
	if !ok {
		links.close()
		return remoteLinks{}, err
	}
	return links, nil
}

// fabricPeers lists the ranks that this one would reach over libfabric. If one rank's list is empty, so is every rank's. problem is
// set if libfabric was wanted and cannot be had.
func (m *Mesh) fabricPeers(l *layout) (peers []int, problem string) {
	allAsked := !slices.ContainsFunc(l.peers, func(other PeerInfo) bool { return other.Fabric != fabricAsked })
	for _, rank := range l.unlinked() {
		if allAsked || m.ranks.HostID(rank) != m.ranks.HostID(m.rank) {
			peers = append(peers, rank)
		}
	}
	without := slices.IndexFunc(l.peers, func(other PeerInfo) bool { return other.Fabric == fabricNowhere })
	if len(peers) > 0 && without >= 0 {
		return nil, m.ranks.Describe(without) + " has no RDMA adapter, or its NCCL_NET, NCCL_IB_DISABLE or GOCCL_TLS rules libfabric out"
	}
	return peers, ""
}

// noteOverhead is more than a note with a problem needs beside that text.
const noteOverhead = 8

// problemNote cuts the text short if a note could not hold it.
func problemNote(format string, args ...any) *wire.FabricNote {
	text := fmt.Appendf(nil, format, args...)
	return &wire.FabricNote{Problem: text[:min(len(text), control.MaxPeerInfo-noteOverhead)]}
}

func (m *Mesh) startFabric(network *fabric.Network, l *layout) *wire.FabricNote {
	job, _ := launcher.Find(config.Getenv) // this communicator may be only a part of it
	if err := network.Start(max(len(l.peers), job.Size)); err != nil {
		return problemNote("%v", err)
	}
	if !inOneNamespace(l.peers) && network.MayUseTCP() && m.settings.TLS != handshake.EncryptNone {
		return problemNote("%v is not known to be RDMA, and cannot be encrypted; GOCCL_TLS=0 allows it", network)
	}
	m.log.Named("NET").Info("libfabric is ready", zap.Stringer("using", network))
	return &wire.FabricNote{Address: network.Address(), Speed: network.Speed()}
}

// tryFabric makes the links, and a round trip on a few of them. The caller owns the links, whatever the note says.
func (m *Mesh) tryFabric(
	ctx context.Context, network *fabric.Network, peers []int, notes []*wire.FabricNote, domains []int32,
) (remoteLinks, *wire.FabricNote) {
	links := remoteLinks{byRank: map[int]transport.Remote{}, cost: plan.RDMA(slowest(wire.Map(notes, (*wire.FabricNote).GetSpeed)))}
	other := slices.IndexFunc(notes, func(n *wire.FabricNote) bool { return !fabric.CanTalk(notes[0].GetAddress(), n.GetAddress()) })
	if other >= 0 {
		return links, problemNote("rank 0 and %s have different providers", m.ranks.Describe(other))
	}
	for _, rank := range peers {
		link, err := network.Connect(notes[rank].GetAddress(), m.secret.Name())
		if err != nil {
			return links, problemNote("it cannot link to %s: %v", m.ranks.Describe(rank), err)
		}
		links.byRank[rank] = link
	}
	limit := roundTripLimit
	if m.settings.HeartbeatTimeout > 0 {
		limit = min(limit, m.settings.HeartbeatTimeout)
	}
	for _, rank := range trialPartners(m.rank, peers, domains) {
		if err := network.RoundTrip(ctx, links.byRank[rank], limit); err != nil {
			return links, problemNote("its round trip to %s failed: %v", m.ranks.Describe(rank), err)
		}
	}
	return links, new(wire.FabricNote)
}

// trialPartners picks up to two peers, on the next host that has any. One has this rank's local rank, and the other the following one.
// Each local rank usually has its own adapter, so this tries every adapter, within its rail and across rails, without connecting
// every pair of ranks.
func trialPartners(own int, peers []int, hosts []int32) []int {
	next := hosts[peers[0]]
	for _, rank := range peers {
		if hosts[rank] > hosts[own] { // hosts are numbered in the order of their first ranks
			next = hosts[rank]
			break
		}
	}
	there := slices.DeleteFunc(slices.Clone(peers), func(rank int) bool { return hosts[rank] != next })
	localRank := 0
	for _, host := range hosts[:own] {
		if host == hosts[own] {
			localRank++
		}
	}
	return slices.Compact([]int{there[localRank%len(there)], there[(localRank+1)%len(there)]})
}

// shareFabricNotes returns every rank's note, and whether all went well. If a note has a problem, it logs that.
func (m *Mesh) shareFabricNotes(ctx context.Context, step string, own *wire.FabricNote) (notes []*wire.FabricNote, ok bool, err error) {
	texts, err := m.ranks.AllGatherAtStartUp(ctx, step, wire.Marshal(own))
	if err != nil {
		return nil, false, fault.Wrap(fault.System, err, "the %s failed", step)
	}
	for _, text := range texts {
		note := new(wire.FabricNote)
		if proto.Unmarshal(text, note) != nil {
			note = problemNote("what it says cannot be read")
		}
		notes = append(notes, note)
	}
	culprit := slices.IndexFunc(notes, func(n *wire.FabricNote) bool { return len(n.GetProblem()) > 0 })
	if culprit < 0 {
		return notes, true, nil
	}
	if len(own.GetProblem()) > 0 {
		culprit = m.rank
	}
	m.WarnOnce("libfabric", fmt.Sprintf("using TCP, since %s cannot use libfabric: %s", m.ranks.Describe(culprit), notes[culprit].GetProblem()))
	return nil, false, nil
}
