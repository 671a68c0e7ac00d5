package core

// This file keeps the list of a process's communicators, for all that concerns more than one of them.

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"

	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/status"
)

// living lists the communicators that are connected and not closed. Nothing blocks under its lock.
var living struct {
	sync.Mutex
	comms       map[*Comm]bool
	stopServing func()
	servers     map[control.Served]*surveyed
}

// surveyed is a connection over which a server can ask after this process's communicators.
type surveyed struct {
	users  int
	hangUp context.CancelFunc
}

// speaksToServer is true of ranks 0 and 1: one would do, but it may be the very rank that is stuck.
func (c *Comm) speaksToServer() bool { return c.rank < 2 && c.served != control.Served{} }

func (c *Comm) enlist() {
	living.Lock()
	defer living.Unlock()
	if len(living.comms) == 0 {
		var err error
		living.comms, living.servers = map[*Comm]bool{}, map[control.Served]*surveyed{}
		if living.stopServing, err = status.Serve(describeProcess, c.logPanic); err != nil {
			c.log.Sugar().Warnf("goccl status will not find this process: %v", err)
		}
	}
	living.comms[c] = true
	if !c.speaksToServer() {
		return
	}
	if served, log := c.served, c.log; living.servers[served] == nil {
		ctx, cancel := context.WithCancel(context.Background())
		living.servers[served] = &surveyed{hangUp: cancel}
		fault.Go(func(err error) { log.Error(err.Error()) }, func() {
			served.Answer(ctx, func() []byte { return status.Encode(describeServed(served)) })
		})
	}
	living.servers[c.served].users++
}

func (c *Comm) delist() {
	living.Lock()
	defer living.Unlock()
	if !living.comms[c] {
		return
	}
	delete(living.comms, c)
	if len(living.comms) == 0 && living.stopServing != nil {
		living.stopServing()
	}
	if s := living.servers[c.served]; c.speaksToServer() {
		s.users--
		if s.users == 0 {
			s.hangUp()
			delete(living.servers, c.served)
		}
	}
}

// livingComms lists the largest first. They may be closed at any time.
func livingComms(chosen func(*Comm) bool) []*Comm {
	living.Lock()
	comms := slices.Collect(maps.Keys(living.comms))
	living.Unlock()
	comms = slices.DeleteFunc(comms, func(c *Comm) bool { return !chosen(c) })
	slices.SortFunc(comms, func(a, b *Comm) int { return cmp.Or(b.size-a.size, cmp.Compare(a.id, b.id)) })
	return comms
}

// family lists the communicators of this rank's actor.
func (c *Comm) family() []*Comm {
	return livingComms(func(other *Comm) bool { return other.actor == c.actor })
}
