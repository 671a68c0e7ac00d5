package gpu

// This file makes a Comm an exec.Inspector.

import (
	"goccl/core/internal/call"
	"goccl/core/internal/exec"
)

// Waiting makes no driver call.
func (c *Comm) Waiting(out []call.Waiting) []call.Waiting {
	if c.relays.Load() {
		out = c.relay.Waiting(out)
	}
	if e := c.connectedTo.Load(); e != nil && c.params.Members.Failure() == nil {
		out = e.rma.Waiting(e.shared.Waiting(out))
	}
	return out
}

func (c *Comm) Busy() bool {
	e := c.connectedTo.Load()
	return e != nil && (e.shared.Busy() || e.rma.Watched())
}

func (c *Comm) History() (h call.History) {
	if e := c.connectedTo.Load(); e != nil {
		h = e.shared.History()
	}
	if c.relays.Load() {
		parts := c.relay.History()
		h.Leads, h.From, h.Until = parts.Leads, parts.From, parts.Until
	}
	return h
}

func (c *Comm) Status(peer int, seq uint64) (s exec.Status) {
	e := c.connectedTo.Load()
	if e == nil {
		return s
	}
	last, issued := e.shared.Last()
	if c.rmaWasLast.Load() {
		last = e.rma.Last()
	}
	// The pending calls are read first. One that reaches the links meanwhile is then counted twice, but never missed.
	var pendingSends, pendingOthers bool
	for _, w := range e.shared.Waiting(nil) {
		pendingSends = pendingSends || w.Relayed && w.Kind == call.Send
		pendingOthers = pendingOthers || w.Relayed && w.Kind != call.Send
	}
	for _, w := range e.rma.Waiting(nil) {
		pendingSends = pendingSends || call.Delivers(w.Kind)
	}
	s.Issued = issued
	if c.relays.Load() {
		s = c.relay.Status(peer, seq)
	}
	s.Last, s.PendingSends, s.PendingOthers = last, pendingSends, pendingOthers
	return s
}

func (c *Comm) Unreceived(rank int, tag int32) (call.Record, bool) {
	sent, found := c.relay.Unreceived(rank, tag)
	if e := c.connectedTo.Load(); !found && e != nil {
		return e.shared.Unreceived(rank, tag)
	}
	return sent, found
}

func (c *Comm) UsesLinks() bool { return c.relays.Load() }

func (c *Comm) Compare(theirs *exec.Status) error { return c.relay.Compare(theirs) }

func (c *Comm) Correspondents() []int { return c.relay.Correspondents() }

func (c *Comm) TilesFrom(rank int) uint64 { return c.relay.TilesFrom(rank) }
