package core

import (
	"context"
	"slices"
	"strings"
	"sync"

	"goccl/core/internal/call"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/status"
)

// histories are those of host memory and of CUDA memory.
func (c *Comm) histories() (both [2]call.History) {
	both[0] = c.host.History()
	if g := c.gpu.Load(); g != nil {
		both[1] = g.History()
	}
	if c.relays.Load() {
		parts := c.relay.History()
		both[1].Leads, both[1].From, both[1].Until = parts.Leads, parts.From, parts.Until
	}
	return both
}

func (c *Comm) seatOf(rank int, state string) status.Rank {
	member := c.group.Load().Member(rank)
	return status.Rank{Rank: rank, Host: member.Host, PID: member.PID, State: state}
}

func (c *Comm) ownStatus() *status.Rank {
	r := c.seatOf(c.rank, status.Busy)
	var last []string
	for _, h := range c.histories() {
		r.Calls, r.Bytes = r.Calls+h.Calls, r.Bytes+h.Bytes
		r.Leads = append(r.Leads, status.Leads{Leads: h.Leads, From: h.From, Until: h.Until})
		if h.Calls > 0 {
			last = append(last, h.Recent[len(h.Recent)-1].String())
		}
	}
	r.Last = strings.Join(last, " and ")
	for _, w := range c.waits() {
		r.State = status.Waiting
		r.Current = append(r.Current, status.Call{Call: w.String(), Age: w.Age.Seconds(), WaitsFor: w.Peers})
	}
	if err := c.failure.Err(); err != nil {
		r.State, r.Failure = status.Failed, fault.From(err).Message
	}
	return &r
}

// statusOf asks some ranks, this one too.
func (c *Comm) statusOf(ranks []int) status.Comm {
	ranks = slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool { return rank < 0 || rank >= c.size })
	described := status.Comm{Job: c.job, ID: c.id, Name: c.name, Size: c.size, Ranks: make([]status.Rank, len(ranks))}
	for i, r := range c.askAll(context.Background(), ranks, question{Status: true}) {
		switch {
		case r != nil && r.State != nil:
			described.Ranks[i] = *r.State
		case c.departures.has(ranks[i]):
			described.Ranks[i] = c.seatOf(ranks[i], status.Gone)
		default:
			described.Ranks[i] = c.seatOf(ranks[i], status.Stopped)
		}
	}
	return described
}

func describeComms(comms []*Comm, ranks func(*Comm) []int) []status.Comm {
	described := make([]status.Comm, len(comms))
	var asking sync.WaitGroup
	for i, c := range comms {
		asking.Add(1)
		fault.Go(c.logPanic, func() {
			defer asking.Done()
			described[i] = c.statusOf(ranks(c))
		})
	}
	asking.Wait()
	return described
}

func describeProcess(request status.Request) []status.Comm {
	if len(request) == 0 {
		return describeComms(livingComms(func(*Comm) bool { return true }), func(c *Comm) []int { return []int{c.rank} })
	}
	return describeComms(livingComms(func(c *Comm) bool { return request[c.id] != nil }), func(c *Comm) []int { return request[c.id] })
}

func describeServed(at control.Served) []status.Comm {
	return describeComms(livingComms(func(c *Comm) bool { return c.served == at && c.speaksToServer() }), (*Comm).everyone)
}
