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
	Rank     int
	Job      Ranks
	Secret   handshake.Secret // the communicator's
	Log      *zap.Logger
	Engine   *host.Engine
	Doorbell transport.Doorbell // the engine's

	// WithLinks calls f with the link to each rank.
	WithLinks func(f func([]transport.Link)) bool
	// Tell has a rank pass an epoch to its Client's Hear. It does not block.
	Tell func(rank int, epoch uint64)
	// Fail ends the communicator.
	Fail func(error)
}

// note is a rank's part in the setup.
type note struct {
	CommName uint32
	Measured bool                         // Speeds is valid
	Speeds   [config.MostReducers]float32 // from this member to each server; zero if it is out of reach
}

// measured remembers this process's notes, so that only its first communicator of a size has to wait for a measurement.
var measured sync.Map

// Connect returns a planner that may use the servers, and this rank's client. That is nil unless the rank is a member and some server
// works. All ranks must name equally many servers.
func Connect(ctx context.Context, p Params, settings *config.Settings, planner *plan.Planner) (*plan.Planner, *Client, error) {
	ranks := planner.ReducerMembers()
	c := &Client{
		Params: p, credentials: credentialsOf(settings), addresses: settings.Reducers, compression: settings.Compression,
		members: members{ranks: ranks, own: slices.Index(ranks, p.Rank)}, silence: min(settings.HeartbeatTimeout, dialLimit),
		done: make(chan struct{}), news: make(chan struct{}, 1),
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.comm = p.Engine.NewComm(host.Params{Rank: p.Rank, Size: len(planner.Hosts), Log: p.Log, Failure: &c.failure, Failed: func() {}, Stalled: func() {}})
	notes, err := c.shareSpeeds(ctx, time.Duration(2*planner.Network.Latency*float64(time.Second)))
	if err != nil {
		c.Close()
		return nil, nil, err
	}
	c.speeds = make([]float64, len(c.addresses))
	working := 0
	for i := range c.speeds {
		if !slices.ContainsFunc(ranks, func(rank int) bool { return notes[rank].Speeds[i] == 0 }) {
			working++
			for _, rank := range ranks {
				c.speeds[i] += float64(notes[rank].Speeds[i])
			}
		}
	}
	withServers := planner.WithReducers(plan.Reducers{Count: working, Speed: c.hostSpeed()})
	p.Log.Named("INIT").Info("found reducing servers", zap.Int("servers", working), zap.Float64s("bytes a second", c.speeds))
	if working == 0 || c.own < 0 {
		c.Close()
		return withServers, nil, nil
	}
	names := make([]uint32, len(notes))
	for rank := range notes {
		names[rank] = notes[rank].CommName
	}
	p.WithLinks(func(links []transport.Link) { c.comm.Connect(links, names, planner) })
	depth, tileBytes := withServers.ReducerWindow()
	c.depth = depth
	c.terms = terms{Members: uint32(len(ranks)), Ranks: uint32(len(notes)), Window: uint32(depth * planner.Lanes()), TileBytes: uint32(tileBytes)}
	return withServers, c, nil
}

// hostSpeed is what the servers together take from one member.
func (c *Client) hostSpeed() (speed float64) {
	for _, each := range c.speeds {
		speed += each / float64(len(c.ranks))
	}
	return speed
}

// shareSpeeds returns every rank's note. If any member has to measure, all do, since a figure holds only while they all send.
func (c *Client) shareSpeeds(ctx context.Context, roundTrip time.Duration) (notes []note, err error) {
	key := fmt.Sprint(c.addresses, len(c.ranks), c.key.Name())
	var own note
	if known, found := measured.Load(key); found {
		own = known.(note)
	}
	own.CommName = c.comm.Name()
	notes, err = c.share(ctx, own)
	if err != nil || !slices.ContainsFunc(c.ranks, func(rank int) bool { return !notes[rank].Measured }) {
		return notes, err
	}
	if c.own >= 0 {
		own.Measured = true
		c.measureAll(ctx, own.Speeds[:], min(max(measuredTrips*roundTrip, shortestMeasure), longestMeasure))
		if ctx.Err() == nil && slices.Max(own.Speeds[:]) > 0 {
			measured.Store(key, own)
		}
	}
	return c.share(ctx, own)
}

func (c *Client) measureAll(ctx context.Context, speeds []float32, length time.Duration) {
	var measuring sync.WaitGroup
	for i, address := range c.addresses {
		measuring.Go(func() {
			speed, err := c.measure(ctx, address, length)
			speeds[i] = float32(speed)
			if err != nil && ctx.Err() == nil {
				c.Log.Sugar().Warnf("going on without the reducing server %s: %v", address, err)
			}
		})
	}
	measuring.Wait()
}

func (c *Client) share(ctx context.Context, own note) (notes []note, err error) {
	const step = "search for reducing servers"
	text, _ := binary.Append(nil, binary.LittleEndian, own) // its size is fixed
	texts, err := c.Job.AllGatherAtStartUp(ctx, step, text)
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
