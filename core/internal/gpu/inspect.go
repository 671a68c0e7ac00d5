package gpu

// This file makes a Comm an exec.Inspector.

import (
	"goccl/core/internal/call"
	"goccl/core/internal/exec"
)

// Waiting makes no driver call.
func (c *Comm) Waiting(out []call.Waiting) []call.Waiting {
	if c.channel.Used() {
		out = c.channel.Waiting(out)
	}
	if e := c.executors.Load(); e != nil && c.params.Members.Failure() == nil {
		out = e.oneSided.Waiting(e.waiting(out))
	}
	return out
}

func (c *Comm) Busy() bool {
	e := c.executors.Load()
	return e != nil && (e.Active() || e.oneSided.Active())
}

func (c *Comm) History() (h call.History) {
	if e := c.executors.Load(); e != nil {
		h = e.History()
	}
	if c.channel.Used() {
		parts := c.channel.History()
		h.Leads, h.From, h.Until = parts.Leads, parts.From, parts.Until
	}
	return h
}

func (c *Comm) Status(peer int, seq uint64) (s exec.Status) {
	e := c.executors.Load()
	if e == nil {
		return s
	}
	last, issued := e.Last()
	if c.lastWasOneSided.Load() {
		last = e.oneSided.Last()
	}
	// The pending calls are read first. One that reaches the links meanwhile is then counted twice, but never missed.
	var pendingSends, pendingOthers bool
	for _, w := range e.waiting(nil) {
		pendingSends = pendingSends || w.Relayed && w.Kind == call.Send
		pendingOthers = pendingOthers || w.Relayed && w.Kind != call.Send
	}
	for _, w := range e.oneSided.Waiting(nil) {
		pendingSends = pendingSends || call.Delivers(w.Kind)
	}
	s.Issued = issued
	if c.channel.Used() {
		s = c.channel.Status(peer, seq)
	}
	s.Last, s.PendingSends, s.PendingOthers = last, pendingSends, pendingOthers
	return s
}

func (c *Comm) Unreceived(rank int, tag int32) (call.Record, bool) {
	sent, found := c.channel.Unreceived(rank, tag)
	if e := c.executors.Load(); !found && e != nil {
		return e.unreceived(rank, tag)
	}
	return sent, found
}

func (c *Comm) UsesLinks() bool { return c.channel.Used() }

func (c *Comm) Compare(theirs *exec.Status) error { return c.channel.Compare(theirs) }

func (c *Comm) Correspondents() []int { return c.channel.Correspondents() }

func (c *Comm) TilesFrom(rank int) uint64 { return c.channel.TilesFrom(rank) }
