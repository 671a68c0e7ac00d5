package collnet

// This file finds the servers as a communicator forms. Every rank takes part, so that all plan from the same figures.

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/internal/codec"
	"goccl/internal/handshake"
	"goccl/transport"
)

// Ranks is what this package needs to know of its communicator's ranks.
type Ranks interface {
	// AllGatherAtStartUp gives every rank a short note from each, over the control plane.
	AllGatherAtStartUp(ctx context.Context, purpose string, note []byte) ([][]byte, error)
	// HasGone reports whether a rank is known to have left or exited.
	HasGone(rank int) bool
}

// Params is what Connect needs.
type Params struct {
	Rank, Size int
	Job        Ranks
	Secret     handshake.Secret // the communicator's
	Log        *zap.Logger
	Engine     *host.Engine
	Doorbell   transport.Doorbell // the engine's

	// WithLinks calls f with the link to each rank.
	WithLinks func(f func([]transport.Link)) bool
	// Tell has a rank pass an epoch to its Servers.Hear. It does not block.
	Tell func(rank int, memory Memory, epoch uint64)
	// Fail ends the communicator.
	Fail func(error)
}

// Memory is a kind of memory. The calls on each have a Client of their own, since they have no order between them.
type Memory uint8

// The kinds.
const (
	Host Memory = iota
	CUDA
	memories
)

// Servers is a communicator's reducing servers, as one of its ranks sees them. Its methods are safe for concurrent use.
type Servers struct {
	Params
	credentials
	addresses   []string
	speeds      []float64 // by server, as all ranks have them; zero for one that does not work
	memberRanks []int
	compression codec.Mode
	silence     time.Duration // after which a server counts as dead

	clients []*Client // by Memory; nil unless this rank is a member, and some server works
}

// note is a rank's part in the setup.
type note struct {
	CommNames [memories]uint32
	Measured  bool                         // Speeds is valid
	Speeds    [config.MostReducers]float32 // from this member to each server; zero if it is out of reach
}

// measured remembers this process's notes, so that only its first communicator of a size has to wait for a measurement.
var measured sync.Map

// Connect is called by every rank. All must name equally many servers.
func Connect(ctx context.Context, p Params, settings *config.Settings, planner *plan.Planner) (*Servers, error) {
	s := &Servers{
		Params: p, credentials: credentialsOf(settings), addresses: settings.Reducers, speeds: make([]float64, len(settings.Reducers)),
		memberRanks: planner.ReducerMembers(), compression: settings.Compression, silence: min(settings.HeartbeatTimeout, dialLimit),
	}
	var names [memories]uint32
	for memory := Host; memory < memories && slices.Contains(s.memberRanks, p.Rank); memory++ {
		s.clients = append(s.clients, s.newClient(memory))
		names[memory] = s.clients[memory].comm.Name()
	}
	notes, err := s.shareSpeeds(ctx, names, time.Duration(2*planner.Network.Latency*float64(time.Second)))
	for i := 0; err == nil && i < len(s.speeds); i++ {
		if !slices.ContainsFunc(s.memberRanks, func(rank int) bool { return notes[rank].Speeds[i] == 0 }) {
			for _, rank := range s.memberRanks {
				s.speeds[i] += float64(notes[rank].Speeds[i])
			}
		}
	}
	if s.Describe().Count == 0 {
		s.Close()
		s.clients = nil
		return s, err
	}
	p.Log.Named("INIT").Info("found reducing servers", zap.Strings("servers", s.addresses), zap.Float64s("bytes a second", s.speeds))
	for memory, c := range s.clients {
		lanes := [memories]int{Host: planner.Lanes(), CUDA: plan.ReducerChannels}[memory]
		depth, tileBytes := planner.WithReducers(s.Describe().On(lanes)).ReducerWindow()
		c.depth = depth
		c.terms = terms{Members: uint32(len(c.ranks)), Ranks: uint32(p.Size), Window: uint32(depth * lanes), TileBytes: uint32(tileBytes)}
		var names []uint32
		for _, n := range notes {
			names = append(names, n.CommNames[memory])
		}
		p.WithLinks(func(links []transport.Link) { c.comm.Connect(links, names, planner) })
	}
	return s, nil
}

// Describe is for the planner.
func (s *Servers) Describe() plan.Reducers {
	working := slices.DeleteFunc(slices.Clone(s.speeds), func(speed float64) bool { return speed == 0 })
	return plan.Reducers{Count: len(working), Speed: s.hostSpeed()}
}

// For returns nil if this rank does not talk to the servers.
func (s *Servers) For(memory Memory) host.Reducer {
	if s.clients == nil {
		return nil
	}
	return s.clients[memory]
}

// Hear takes what another member has given to Params.Tell. It does not block.
func (s *Servers) Hear(memory Memory, epoch uint64) {
	if int(memory) < len(s.clients) {
		s.clients[memory].hear(epoch)
	}
}

// Leave follows this rank's last call. It returns once no other rank can need this one for the results of theirs, or ctx has ended.
func (s *Servers) Leave(ctx context.Context) {
	for _, c := range s.clients {
		c.leave(ctx)
	}
}

// Close frees everything at once.
func (s *Servers) Close() {
	for _, c := range s.clients {
		c.close()
	}
}

// hostSpeed is what the servers together take from one member.
func (s *Servers) hostSpeed() (speed float64) {
	for _, each := range s.speeds {
		speed += each / float64(len(s.memberRanks))
	}
	return speed
}

// shareSpeeds returns every rank's note. If any member has to measure, all do, since a figure holds only while they all send.
func (s *Servers) shareSpeeds(ctx context.Context, names [memories]uint32, roundTrip time.Duration) (notes []note, err error) {
	key := fmt.Sprint(s.addresses, len(s.memberRanks), s.key.Name())
	var own note
	if known, found := measured.Load(key); found {
		own = known.(note)
	}
	own.CommNames = names
	notes, err = s.share(ctx, own)
	if err != nil || !slices.ContainsFunc(s.memberRanks, func(rank int) bool { return !notes[rank].Measured }) {
		return notes, err
	}
	if s.clients != nil {
		own.Measured = true
		s.measureAll(ctx, own.Speeds[:], min(max(measuredTrips*roundTrip, shortestMeasure), longestMeasure))
		if ctx.Err() == nil && slices.Max(own.Speeds[:]) > 0 {
			measured.Store(key, own)
		}
	}
	return s.share(ctx, own)
}

func (s *Servers) measureAll(ctx context.Context, speeds []float32, length time.Duration) {
	var measuring sync.WaitGroup
	for i, address := range s.addresses {
		measuring.Go(func() {
			speed, err := s.measure(ctx, address, length)
			speeds[i] = float32(speed)
			if err != nil && ctx.Err() == nil {
				s.Log.Sugar().Warnf("going on without the reducing server %s: %v", address, err)
			}
		})
	}
	measuring.Wait()
}

func (s *Servers) share(ctx context.Context, own note) (notes []note, err error) {
	const step = "search for reducing servers"
	text, _ := binary.Append(nil, binary.LittleEndian, own) // its size is fixed
	texts, err := s.Job.AllGatherAtStartUp(ctx, step, text)
	if err != nil {
		return nil, fault.Wrap(fault.From(err).Code, err, "the %s failed", step)
	}
	notes = make([]note, len(texts))
	for rank, text := range texts {
		if _, err := binary.Decode(text, binary.LittleEndian, &notes[rank]); err != nil {
			return nil, fault.Wrap(fault.Internal, err, "what rank %d says of the reducing servers cannot be read", rank)
		}
	}
	return notes, nil
}
