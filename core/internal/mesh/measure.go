package mesh

// This file measures the links between networks as a communicator forms, and so also finds ranks that cannot reach each other. The first
// rank in each network namespace measures the way to the next, round a ring. That takes each host's link once in each direction,
// however many hosts there are. All ranks then get all results, and plan from the same figures.

import (
	"context"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"goccl/core/internal/control"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/internal/clock"
	"goccl/internal/netif"
	"goccl/internal/relay"
	"goccl/transport"
	"goccl/transport/tcp"
)

// reachLimit is how long two ranks may take to find a way to each other.
const reachLimit = 15 * time.Second

// mostCheckedNetworks is the largest job in which every pair of networks is tried. Each try takes a few round trips.
const mostCheckedNetworks = 16

// ring lists the first rank of each network, and gives each rank's place in that list.
func (l *layout) ring() (leaders []int, places []int32) {
	placeOf := map[netif.NetworkID]int32{}
	for rank, info := range l.peers {
		if _, known := placeOf[info.Namespace]; !known {
			placeOf[info.Namespace], leaders = int32(len(leaders)), append(leaders, rank)
		}
		places = append(places, placeOf[info.Namespace])
	}
	return leaders, places
}

// measure corrects what a cluster assumes of its TCP links.
func (m *Mesh) measure(ctx context.Context, l *layout, cluster *plan.Cluster) error {
	leaders, places := l.ring()
	if len(leaders) < 2 {
		return nil
	}
	own := new(wire.LinkNote)
	if place := slices.Index(leaders, m.rank); place >= 0 {
		own = m.measureOnce(ctx, l, leaders[(place+1)%len(leaders)], true)
		for ahead := 2; ahead <= len(leaders)/2 && len(leaders) <= mostCheckedNetworks && len(own.GetProblem()) == 0; ahead++ {
			if note := m.measureOnce(ctx, l, leaders[(place+ahead)%len(leaders)], false); len(note.GetProblem()) > 0 {
				own = note
			}
		}
	}
	notes, err := m.shareLinkNotes(ctx, "measuring of links", own)
	if err != nil {
		return err
	}
	var ring []plan.Measurement
	var undialed []int
	for place, rank := range leaders {
		ring = append(ring, plan.Measurement{Speed: notes[rank].GetSpeed(), RoundTrip: time.Duration(notes[rank].GetRoundTripNs()).Seconds()})
		if !notes[rank].GetDialed() {
			undialed = append(undialed, leaders[(place+1)%len(leaders)])
		}
	}
	cluster.Observe(places, ring)
	for rank, link := range l.links {
		if places[rank] == places[m.rank] {
			continue
		}
		m.tcp().ExpectSpeed(link.(transport.Remote), cluster.LinkBetween(m.rank, rank).Speed)
		if bytes := cluster.InFlightBetween(m.rank, rank); bytes > 0 {
			m.tcp().ExpectInFlight(link.(transport.Remote), bytes)
		}
	}
	if cluster.Sites != nil {
		m.log.Named("INIT").Info("found sites", zap.Int32("sites", slices.Max(cluster.Sites)+1),
			zap.Float64("GB/s between them", cluster.Between.Speed/1e9), zap.Float64("round trip in ms", 2e3*cluster.Between.Latency))
	}
	if len(leaders) <= mostCheckedNetworks || len(undialed) < 2 || m.relay != (relay.Server{}) {
		return nil
	}
	return m.checkPairs(ctx, l, undialed)
}

// measureOnce remembers its result for the endpoint's later communicators, whose start it would otherwise delay.
func (m *Mesh) measureOnce(ctx context.Context, l *layout, rank int, withSpeed bool) *wire.LinkNote {
	there := l.peers[rank].Namespace
	if known, found := m.endpoint.measured.Load(there); found && (!withSpeed || known.(*wire.LinkNote).GetSpeed() > 0) {
		return known.(*wire.LinkNote)
	}
	note := m.reach(ctx, l, rank, withSpeed)
	if len(note.GetProblem()) == 0 {
		m.endpoint.measured.Store(there, note)
	}
	return note
}

func (m *Mesh) reach(ctx context.Context, l *layout, rank int, withSpeed bool) *wire.LinkNote {
	ctx, cancel := clock.WithTimeout(ctx, reachLimit)
	defer cancel()
	ctx, stop := m.ranks.UntilGone(ctx, rank)
	defer stop()
	result, err := m.tcp().Measure(ctx, l.links[rank].(transport.Remote), withSpeed)
	if err == nil {
		return &wire.LinkNote{Speed: result.Speed, RoundTripNs: int64(result.RoundTrip), Dialed: result.Dialed}
	}
	text := fmt.Appendf(nil, "%s and %s cannot reach each other; the first %v", m.ranks.Describe(m.rank), m.ranks.Describe(rank), err)
	if m.ranks.HasGone(rank) {
		text = fmt.Appendf(nil, "%s has gone", m.ranks.Describe(rank))
	}
	return &wire.LinkNote{Problem: text[:min(len(text), control.MaxPeerInfo-noteOverhead)]}
}

// checkPairs has the ranks that could not be dialed try each other.
func (m *Mesh) checkPairs(ctx context.Context, l *layout, undialed []int) error {
	own := new(wire.LinkNote)
	for _, rank := range undialed {
		if slices.Contains(undialed, m.rank) && rank > m.rank && len(own.GetProblem()) == 0 {
			own = m.reach(ctx, l, rank, false)
		}
	}
	_, err := m.shareLinkNotes(ctx, "check of links", own)
	return err
}

// shareLinkNotes returns every rank's note, or the first problem in any.
func (m *Mesh) shareLinkNotes(ctx context.Context, step string, own *wire.LinkNote) (notes []*wire.LinkNote, err error) {
	texts, err := m.ranks.AllGatherAtStartUp(ctx, step, wire.Marshal(own))
	if err != nil {
		return nil, fault.Wrap(fault.From(err).Code, err, "the %s failed", step)
	}
	for rank, text := range texts {
		note := new(wire.LinkNote)
		if err := proto.Unmarshal(text, note); err != nil {
			return nil, fault.Wrap(fault.Internal, err, "what rank %d says of its links cannot be read", rank)
		}
		if len(note.GetProblem()) > 0 {
			return nil, fault.New(fault.RankLost, "%s.\n%s", note.GetProblem(), control.IndirectAdvice)
		}
		notes = append(notes, note)
	}
	return notes, nil
}

// tcp returns nil if the endpoint has no such network.
func (m *Mesh) tcp() *tcp.Network {
	for _, n := range m.endpoint.networks {
		if network, ok := n.network.(*tcp.Network); ok {
			return network
		}
	}
	return nil
}
