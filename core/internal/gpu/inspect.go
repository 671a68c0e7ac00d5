package gpu

// This file makes a Comm an exec.Inspector.

import (
	"goccl/core/internal/call"
	"goccl/core/internal/exec"
)

// Waiting makes no driver call.
func (c *Comm) Waiting(out []call.Waiting) []call.Waiting {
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
		h = e.history()
	}
	return h
}

func (c *Comm) Status(peer int, seq uint64) (s exec.Status) {
	e := c.executors.Load()
	if e == nil {
		return s
	}
	s = e.status(peer, seq)
	if c.lastWasOneSided.Load() {
		s.Last = e.oneSided.Last()
	}
	for _, w := range e.oneSided.Waiting(nil) {
		s.PendingSends = s.PendingSends || call.Delivers(w.Kind)
	}
	return s
}

func (c *Comm) Unreceived(rank int, tag int32) (call.Record, bool) {
	if e := c.executors.Load(); e != nil {
		return e.unreceived(rank, tag)
	}
	return call.Record{}, false
}

func (c *Comm) UsesLinks() bool {
	e := c.executors.Load()
	return e != nil && e.usesConnections()
}

func (c *Comm) Compare(theirs *exec.Status) error {
	if e := c.executors.Load(); e != nil {
		return e.compare(theirs)
	}
	return nil
}

func (c *Comm) Correspondents() []int {
	if e := c.executors.Load(); e != nil {
		return e.correspondents()
	}
	return nil
}

// TilesFrom is zero, since only the kernels count them.
func (c *Comm) TilesFrom(int) uint64 { return 0 }
