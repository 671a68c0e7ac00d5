package core

// This file is what a process's communicators have to do with each other.

import (
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/status"
)

// actor stands for a sequence of calls across communicators: nearly always a process. Ranks that are threads of one have
// an actor each, which the communicators derived from theirs inherit.
type actor uint64

// lineage is what a communicator inherits from its parent.
type lineage struct {
	actor  actor
	job    string // the id of the first ancestor
	served control.Served

	// A communicator that is not a part of another numbers the job's ranks. Shrinking or growing that numbers them anew.
	isPart  bool
	jobRank int32
}

// partOf is the lineage of a subgroup.
func (c *Comm) partOf(ranks []int) lineage {
	l := c.lineage
	l.isPart = l.isPart || len(ranks) < c.size || !slices.IsSorted(ranks)
	return l
}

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

// speaksToServer is true of two ranks, since one may be the trouble.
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
	if living.comms[c] = true; !c.speaksToServer() {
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
	if delete(living.comms, c); len(living.comms) == 0 && living.stopServing != nil {
		living.stopServing()
	}
	if s := living.servers[c.served]; c.speaksToServer() {
		if s.users--; s.users == 0 {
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
	slices.SortFunc(comms, func(a, b *Comm) int {
		if a.size != b.size {
			return b.size - a.size
		}
		return strings.Compare(a.id, b.id)
	})
	return comms
}

// family lists the communicators of this rank's actor.
func (c *Comm) family() []*Comm {
	return livingComms(func(other *Comm) bool { return other.actor == c.actor })
}

// A rank's last words travel over the control plane, and should be heard before its lifeline is believed.
const lastWordsWithin = 20 * time.Millisecond

// noticeDeaths tells the control plane of broken lifelines. It would learn of those deaths itself, but only after the
// kernel has freed the process's memory.
func noticeDeaths() {
	type death struct {
		comm *Comm
		rank int
	}
	var deaths []death
	living.Lock() // which keeps the links open
	for c := range living.comms {
		for _, rank := range c.nearby {
			if c.links[rank].Dead() && !c.departures.has(rank) {
				deaths = append(deaths, death{c, rank})
			}
		}
	}
	living.Unlock()
	if deaths != nil {
		time.AfterFunc(lastWordsWithin, func() {
			for _, d := range deaths {
				fault.Go(d.comm.fail, func() { d.comm.group.Load().Exited(d.rank) })
			}
		})
	}
}

const firstCause = "\n  The first cause was in communicator "

// warnFamily passes a failure on to the ranks of this actor's other communicators. This rank may now give up, and they
// should not blame it.
func (c *Comm) warnFamily(err *fault.Error) {
	_, cause, derived := strings.Cut(err.Message, firstCause)
	if !derived && (err.Code == fault.Aborted || err.Code == fault.InvalidUsage) {
		return
	} else if !derived {
		cause = c.label() + ": " + err.Message
	}
	concerned, _ := binary.Append(nil, binary.LittleEndian, c.actors)
	for _, other := range c.family() {
		if group := other.group.Load(); other.failure.Err() == nil && len(group.Troubles()) < control.MaxTroubles {
			group.Mention(control.Trouble{Message: cause, Concerned: concerned, Calls: other.progress()})
		}
	}
}

func (c *Comm) progress() uint64 {
	both := c.histories()
	return both[0].Until + both[1].Until
}

// flushFamily waits, briefly, until other ranks have heard all that this actor has told them.
func (c *Comm) flushFamily() {
	var flushing sync.WaitGroup
	for group, handler := range control.Unflushed() {
		if other, ok := handler.(*news); ok && other.connected.Load() && other.actor == c.actor && (*Comm)(other) != c {
			flushing.Go(group.Flush)
		}
	}
	if group := c.group.Load(); group != nil {
		group.Flush()
	}
	flushing.Wait()
}

// firstCauseOf returns a line on what may have made a rank go, or nothing. A failure is no cause if the rank had no part in
// it, or if this communicator has long gone on since.
func (c *Comm) firstCauseOf(rank int) string {
	const lasts, overtaken = time.Minute, 16
	if !c.connected.Load() {
		return ""
	}
	for _, t := range c.group.Load().Troubles() {
		concerned := make([]actor, len(t.Concerned)/8)
		_, _ = binary.Decode(t.Concerned, binary.LittleEndian, concerned)
		if strings.Contains(t.Message, fmt.Sprintf("pid %d) exited", c.group.Load().Member(rank).PID)) {
			return ""
		} else if time.Since(t.Learned) < lasts && c.progress() <= t.Calls+overtaken && slices.Contains(concerned, c.actors[rank]) {
			return firstCause + t.Message
		}
	}
	return ""
}
