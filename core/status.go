package core

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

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
		if r.Leads = append(r.Leads, status.Leads{Leads: h.Leads, From: h.From, Until: h.Until}); h.Calls > 0 {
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

func (c *Comm) everyone() []int {
	ranks := make([]int, c.size)
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}

var dumping sync.Mutex

// leaveEvidence saves the last calls and the unfinished events of this actor's communicators.
func (c *Comm) leaveEvidence() {
	dumping.Lock()
	defer dumping.Unlock()
	for _, sibling := range append(slices.DeleteFunc(c.family(), func(other *Comm) bool { return other == c }), c) {
		if sibling.tracer.SaveUnfinished(); sibling.dumpDir != "" {
			sibling.dump()
		}
	}
}

// dump writes the rank's last calls to GOCCL_DUMP_DIR. docs/diagnosis.md describes the format.
func (c *Comm) dump() {
	type calls struct {
		Calls  uint64   `json:"calls"`
		Recent []string `json:"recent"`
	}
	var paths [2]calls
	for i, h := range c.histories() {
		paths[i] = calls{h.Calls, []string{}}
		for _, record := range h.Recent {
			paths[i].Recent = append(paths[i].Recent, record.String())
		}
	}
	seat, failure := c.seatOf(c.rank, ""), ""
	if err := c.failure.Err(); err != nil {
		failure = fault.From(err).Message
	}
	text, _ := json.MarshalIndent(map[string]any{
		"version": 1, "time": time.Now(), "job": c.job, "id": c.id, "name": c.name, "rank": c.rank, "size": c.size,
		"host": seat.Host, "pid": seat.PID, "failure": failure, "host_memory": paths[0], "cuda_memory": paths[1],
	}, "", "  ")
	err := os.MkdirAll(c.dumpDir, 0o750)
	if err == nil {
		err = os.WriteFile(filepath.Join(c.dumpDir, fmt.Sprintf("goccl-%s-rank%d.json", c.id, c.rank)), append(text, '\n'), 0o600)
	}
	if err != nil {
		c.log.Sugar().Warnf("GOCCL_DUMP_DIR: %v", err)
	}
}
