package core

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/internal/handshake"
	"goccl/transport"
	"goccl/transport/fabric"
)

// This file decides whether a communicator uses libfabric. Each step ends with facts that all ranks share, so all decide
// alike:
//
//  1. The cards must show that every rank could use it, and that some pair of ranks would. Only then is it loaded.
//  2. Every rank must open an endpoint, all on one provider.
//  3. Every rank must make a round trip to another host.
//
// If a step fails, the communicator uses TCP and the log says why.

// fabricUse is where a rank's hardware and settings allow libfabric.
type fabricUse uint8

const (
	fabricNowhere      fabricUse = iota
	fabricBetweenHosts           // the default, on a host with an RDMA adapter
	fabricAsked                  // by NCCL_NET; also between the containers or users of one host
)

func fabricUseOf(s *config.Settings) fabricUse {
	switch {
	case s.Net == config.SocketNet || s.TLS == handshake.EncryptAll: // only goccl's TCP can encrypt
		return fabricNowhere
	case s.Net == config.FabricNet:
		return fabricAsked
	case s.NoRDMA || !hasAdapters():
		return fabricNowhere
	default:
		return fabricBetweenHosts
	}
}

// roundTripLimit is how long a fabric may take to connect two ranks and carry a frame each way.
const roundTripLimit = 10 * time.Second

// fabricNote is what a rank tells the others after a step.
type fabricNote struct {
	Problem string
	Address []byte
	Speed   float64 // bytes a second; 0 if unknown
}

// noteHead is the fixed part of an encoded fabricNote. The address and the problem follow it.
type noteHead struct {
	Speed         float64
	AddressLength uint16
}

// encode cuts the problem short if it must.
func (n fabricNote) encode() []byte {
	text, _ := binary.Append(nil, binary.LittleEndian, noteHead{n.Speed, uint16(len(n.Address))}) // its size is fixed
	text = slices.Concat(text, n.Address, []byte(n.Problem))
	return text[:min(len(text), control.MaxCard)]
}

func decodeFabricNote(text []byte) fabricNote {
	var head noteHead
	n, err := binary.Decode(text, binary.LittleEndian, &head)
	end := n + int(head.AddressLength)
	if err != nil || end > len(text) {
		return fabricNote{Problem: "what it says cannot be read"}
	}
	return fabricNote{Speed: head.Speed, Address: text[n:end], Problem: string(text[end:])}
}

// fabricLinks is a rank's links over libfabric. The zero value has none.
type fabricLinks struct {
	byRank map[int]transport.Remote
	cost   plan.Link
}

func (f fabricLinks) close() {
	for _, link := range f.byRank {
		link.Close()
	}
}

// connectFabric returns no links, and no error, if the communicator is to use TCP.
func (c *Comm) connectFabric(ctx context.Context, cards []card, hosts []int32, settings *config.Settings) (fabricLinks, error) {
	peers, problem := c.fabricPeers(cards, hosts)
	if len(peers) == 0 {
		if problem != "" && cards[c.rank].Fabric != fabricNowhere {
			c.warnOnce("libfabric", "using TCP, since "+problem)
		} else if problem != "" {
			c.log.Named("NET").Info("no RDMA", zap.String("because", problem))
		}
		return fabricLinks{}, nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.life, func() { cancel(context.Cause(c.life)) })()

	notes, ok, err := c.shareFabricNotes(ctx, "opening of libfabric", c.openFabric(cards, settings))
	if !ok {
		return fabricLinks{}, err
	}
	links, trial := c.tryFabric(ctx, peers, notes, hosts)
	_, ok, err = c.shareFabricNotes(ctx, "trial of libfabric", trial)
	if !ok {
		links.close()
		return fabricLinks{}, err
	}
	return links, nil
}

// fabricPeers lists the ranks that this one would reach over libfabric. If one rank's list is empty, so is every rank's.
// problem is set if libfabric was wanted and cannot be had.
func (c *Comm) fabricPeers(cards []card, hosts []int32) (peers []int, problem string) {
	group := c.group.Load()
	allAsked := !slices.ContainsFunc(cards, func(other card) bool { return other.Fabric != fabricAsked })
	for rank := range cards {
		if hosts[rank] != hosts[c.rank] && (allAsked || group.Member(rank).HostID != group.Member(c.rank).HostID) {
			peers = append(peers, rank)
		}
	}
	without := slices.IndexFunc(cards, func(other card) bool { return other.Fabric == fabricNowhere })
	if len(peers) > 0 && without >= 0 {
		return nil, c.describe(without) + " has no RDMA adapter, or its NCCL_NET, NCCL_IB_DISABLE or GOCCL_TLS rules libfabric out"
	}
	return peers, ""
}

func (c *Comm) openFabric(cards []card, settings *config.Settings) fabricNote {
	network := c.endpoint.fabric
	if err := network.Start(); err != nil {
		return fabricNote{Problem: err.Error()}
	}
	leavesMachine := slices.ContainsFunc(cards, func(other card) bool { return other.Network != cards[0].Network })
	if leavesMachine && network.MayUseTCP() && settings.TLS != handshake.EncryptNone {
		return fabricNote{Problem: fmt.Sprintf("%v is not known to be RDMA, and cannot be encrypted; GOCCL_TLS=0 allows it", network)}
	}
	c.log.Named("NET").Info("libfabric is ready", zap.Stringer("using", network))
	return fabricNote{Address: network.Address(), Speed: network.Speed()}
}

// tryFabric makes the links, and a round trip on a few of them. The caller closes the links, whatever the note says.
func (c *Comm) tryFabric(ctx context.Context, peers []int, notes []fabricNote, hosts []int32) (fabricLinks, fabricNote) {
	network := c.endpoint.fabric
	speeds := make([]float64, len(notes))
	for rank, note := range notes {
		speeds[rank] = note.Speed
	}
	links := fabricLinks{byRank: map[int]transport.Remote{}, cost: plan.RDMA(slowest(speeds))}
	if other := slices.IndexFunc(notes, func(n fabricNote) bool { return !fabric.CanTalk(notes[0].Address, n.Address) }); other >= 0 {
		return links, fabricNote{Problem: fmt.Sprintf("rank 0 and %s have different providers", c.describe(other))}
	}
	for _, rank := range peers {
		link, err := network.Connect(notes[rank].Address, c.secretName)
		if err != nil {
			return links, fabricNote{Problem: fmt.Sprintf("it cannot link to %s: %v", c.describe(rank), err)}
		}
		links.byRank[rank] = link
	}
	limit := roundTripLimit
	if c.heartbeat > 0 {
		limit = min(limit, c.heartbeat)
	}
	for _, rank := range trialPartners(c.rank, peers, hosts) {
		if err := network.RoundTrip(ctx, links.byRank[rank], limit); err != nil {
			return links, fabricNote{Problem: fmt.Sprintf("its round trip to %s failed: %v", c.describe(rank), err)}
		}
	}
	return links, fabricNote{}
}

// trialPartners picks up to two peers, on the next host that has any. One has this rank's place on that host, and the
// other the following place. Places usually have an adapter each, so this tries every adapter, within its rail and across
// rails, without connecting every pair of ranks.
func trialPartners(own int, peers []int, hosts []int32) []int {
	next := hosts[peers[0]]
	for _, rank := range peers {
		if hosts[rank] > hosts[own] { // hosts are numbered in the order of their first ranks
			next = hosts[rank]
			break
		}
	}
	there := slices.DeleteFunc(slices.Clone(peers), func(rank int) bool { return hosts[rank] != next })
	place := 0
	for _, host := range hosts[:own] {
		if host == hosts[own] {
			place++
		}
	}
	return slices.Compact([]int{there[place%len(there)], there[(place+1)%len(there)]})
}

// shareFabricNotes returns every rank's note, and whether all went well. If a note has a problem, it logs that.
func (c *Comm) shareFabricNotes(ctx context.Context, step string, own fabricNote) (notes []fabricNote, ok bool, err error) {
	texts, err := c.group.Load().Exchange(ctx, step, own.encode(), c.initTimeout)
	if err != nil {
		return nil, false, fault.Wrap(fault.System, err, "the %s failed", step)
	}
	notes = make([]fabricNote, len(texts))
	for rank := range notes {
		notes[rank] = decodeFabricNote(texts[rank])
	}
	culprit := slices.IndexFunc(notes, func(n fabricNote) bool { return n.Problem != "" })
	if culprit < 0 {
		return notes, true, nil
	}
	if own.Problem != "" {
		culprit = c.rank
	}
	c.warnOnce("libfabric", fmt.Sprintf("using TCP, since %s cannot use libfabric: %s", c.describe(culprit), notes[culprit].Problem))
	return nil, false, nil
}
