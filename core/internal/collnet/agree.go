package collnet

// This file begins an epoch. Every member takes part, even one that is in no call.

import (
	"cmp"
	"encoding/binary"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/plan"
	"goccl/internal/clock"
)

// dialLimit is how long a server has to accept a member. One that the last epoch went without has only redialLimit.
const dialLimit, redialLimit = 5 * time.Second, time.Second

// mostFruitless is how many epochs in a row may begin with every member waiting and no new result, before the members give up on the servers.
const mostFruitless = 3

// The tags of the members' messages. Those from firstTileTag on are sumAmongMembers's.
const (
	stateTag = iota
	resultTag
	doneTag
	firstTileTag
)

// state is what a member tells the others.
type state struct {
	Received [plan.MostLanes]uint64
	Servers  [config.MostReducers]uint32 // the ids of those that have accepted it, or zero
	Waits    bool                        // for some result
	Leaving  bool
}

// history is what earlier epochs have shown. It is equal on all members.
type history struct {
	results   uint64
	fruitless int
	begun     bool
	gaveUp    bool // on all servers
	lost      [config.MostReducers]bool
}

// beginEpoch returns a connection for each server that is to be used, and nil for the others. The list is nil if there is none.
func (c *Client) beginEpoch(epoch uint64, past *history) (servers []*conn, goOn bool) {
	own := c.ownState()
	for member, rank := range c.ranks {
		if member != c.own {
			c.Tell(rank, c.memory, epoch)
		}
	}
	dialed := make([]*conn, len(c.addresses))
	if !own.Leaving && !past.gaveUp {
		c.dialAll(epoch, dialed, &own, past)
	}
	all, err := c.catchUp(own)
	goOn = err == nil && !slices.ContainsFunc(all, func(s state) bool { return s.Leaving })
	if goOn {
		servers = c.chooseServers(dialed, all, past)
	}
	for i, conn := range dialed {
		if conn != nil && (servers == nil || servers[i] == nil) {
			conn.close()
		}
	}
	return servers, goOn
}

// ownState forgets the results that came out of order. Other members may lack them, so those tiles will be summed again.
func (c *Client) ownState() (s state) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for number, l := range c.lanes {
		if l != nil {
			s.Received[number] = l.received
			s.Waits = s.Waits || l.submitted > l.received
			clear(l.early)
		}
	}
	s.Leaving = c.leaving
	return s
}

func (c *Client) dialAll(epoch uint64, dialed []*conn, own *state, past *history) {
	session := sessionID(c.Secret.Derive("reducing servers", binary.LittleEndian.AppendUint64([]byte{byte(c.memory)}, epoch)))
	var dialing sync.WaitGroup
	for i, address := range c.addresses {
		if c.speeds[i] == 0 {
			continue
		}
		limit := min(dialLimit, c.silence)
		if past.lost[i] {
			limit = min(limit, redialLimit)
		}
		dialing.Go(func() {
			ctx, cancel := clock.WithTimeout(c.ctx, limit)
			defer cancel()
			h := hello{Session: session, Member: uint32(c.own), Compression: c.compression, Speed: c.speeds[i], terms: c.terms}
			conn, err := c.dial(ctx, address, h)
			for tries := 0; tries < 10 && ctx.Err() == nil && mayPass(err, epoch); tries++ {
				c.sleep(100*time.Millisecond, nil)
				conn, err = c.dial(ctx, address, h)
			}
			if err == nil {
				dialed[i], own.Servers[i] = conn, conn.server
			} else {
				c.Log.Named("NET").Sugar().Infof("cannot use the reducing server %s: %v", address, err)
			}
		})
	}
	dialing.Wait()
}

// mayPass reports whether to dial again. A connection may have been reset, and the last epoch may still have the server's memory.
func mayPass(err error, epoch uint64) bool {
	var refusal admission
	if errors.As(err, &refusal) {
		return refusal == full && epoch > 1
	}
	return err != nil && !errors.Is(err, syscall.ECONNREFUSED)
}

// catchUp returns every member's state. All of them then have every result that any of them had.
func (c *Client) catchUp(own state) (all []state, err error) {
	defer c.abortIfAMemberGoes()()
	all = make([]state, len(c.ranks))
	all[c.own] = own
	err = c.withOthers(
		func(to int) error { return c.send(to, stateTag, own) },
		func(from int) error { return c.receive(from, stateTag, &all[from]) })
	if err != nil {
		return nil, err
	}
	var leaders [plan.MostLanes]int
	for number := range leaders {
		for member := range all {
			if all[member].Received[number] > all[leaders[number]].Received[number] {
				leaders[number] = member
			}
		}
	}
	// owed calls f for each result that one member must give another.
	owed := func(from, to int, f func(position) error) (err error) {
		for number, leader := range leaders {
			for index := all[to].Received[number]; leader == from && index < all[from].Received[number] && err == nil; index++ {
				err = f(position{uint32(number), index})
			}
		}
		return err
	}
	err = c.withOthers(
		func(to int) error {
			return owed(c.own, to, func(at position) error { return c.sendFrame(to, resultTag, c.keptResult(at)) })
		},
		func(from int) error {
			return owed(from, c.own, func(position) error {
				f, err := c.receiveFrame(from, resultTag)
				if err == nil {
					c.accept(f)
				}
				return err
			})
		})
	if err != nil {
		return nil, err
	}
	return all, c.withOthers(
		func(to int) error { return c.send(to, doneTag, true) },
		func(from int) error { return c.receive(from, doneTag, new(bool)) })
}

func (c *Client) keptResult(at position) *frame {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lanes[at.Lane].results[c.placeOf(at.Index)]
}

// abortIfAMemberGoes keeps the members' messages from waiting for ever, until stop is called.
func (c *Client) abortIfAMemberGoes() (stop func()) {
	const every = 100 * time.Millisecond
	stopped, watching := make(chan struct{}), new(sync.WaitGroup)
	watching.Go(func() {
		for {
			select {
			case <-stopped:
				return
			case <-time.After(every):
			}
			if slices.ContainsFunc(c.ranks, c.Job.HasGone) {
				c.abortMessages()
			}
		}
	})
	return func() {
		close(stopped)
		watching.Wait()
	}
}

// chooseServers keeps those at which all members have arrived.
func (c *Client) chooseServers(dialed []*conn, all []state, past *history) (servers []*conn) {
	var results uint64
	for number := range plan.MostLanes {
		results += slices.MaxFunc(all, func(a, b state) int { return cmp.Compare(a.Received[number], b.Received[number]) }).Received[number]
	}
	switch {
	case results > past.results:
		past.results, past.fruitless = results, 0
	case !slices.ContainsFunc(all, func(s state) bool { return !s.Waits }):
		past.fruitless++
	case past.begun: // The job is idle, so this says nothing of the servers. One that keeps failing must not keep the members busy.
		c.sleep(100*time.Millisecond, nil)
	}
	past.begun = true
	servers, count := make([]*conn, len(dialed)), 0
	for i, conn := range dialed {
		works := conn != nil && !slices.ContainsFunc(all, func(s state) bool { return s.Servers[i] != conn.server })
		if works {
			servers[i] = conn
			count++
		} else if c.speeds[i] > 0 && !past.lost[i] && c.own == 0 {
			c.Log.Sugar().Warnf("going on without the reducing server %s, which is full or out of reach", c.addresses[i])
		}
		past.lost[i] = !works
	}
	const leastShare = 3 // With under a third of the servers, the members are faster by themselves.
	if leastShare*count >= c.Describe().Count && past.fruitless <= mostFruitless {
		return servers
	}
	past.gaveUp = true
	if c.own == 0 {
		c.Log.Warn("too few reducing servers work, so the ranks do the sums themselves")
	}
	return nil
}
