package device

// This file has what a Comm tells the monitor and recovery, and the journal in which executors note their calls for them.

import (
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/trace"
)

// NextID returns a number by which the monitor can tell a call, or one replay of it, from the others. It needs Mu.
func (c *Comm) NextID() uint64 {
	c.lastID++
	return c.lastID
}

// LastID is the latest result of NextID. It needs Mu.
func (c *Comm) LastID() uint64 { return c.lastID }

// AddToJournal notes a call, whose seq is zero unless it is a collective. It needs Mu.
func (c *Comm) AddToJournal(made *call.Call, seq uint64) *call.Record {
	record := c.journal.Add(made, c.Rank, c.Size)
	record.Seq = seq
	return record
}

// RecordCallTime notes when this rank made a collective. Ranks that share a control block share a clock, so their times can be compared.
// It needs Mu.
func (c *Comm) RecordCallTime(seq uint64) {
	c.lastLead = seq
	c.journal.AddLead(call.Lead{Seq: seq, By: -time.Duration(trace.Now())})
}

// Last returns the last call made, or zero, and the number of the last collective that was given to AddLead.
func (c *Comm) Last() (call.Record, uint64) {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	return c.journal.Last(), c.lastLead
}

// History copies the journal.
func (c *Comm) History() call.History {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	return c.journal.History(c.lastLead)
}

// Active reports whether unfinished calls may appear with no further call: a goroutine is making one, or a graph exists.
func (c *Comm) Active() bool {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	return !c.closed && !c.Aborted() && (c.users > 0 || c.graphCount > 0)
}

// ReplaysQueued reports whether a graph has been launched whose calls have yet to end. An executor's Waiting lists those only once
// their stream has reached them.
func (c *Comm) ReplaysQueued() bool {
	if !c.HasGraphs() || c.Aborted() {
		return false
	}
	d := c.Device()
	var s Session
	defer s.Leave()
	if err := s.Enter(d); err != nil {
		return false
	}
	for _, graph := range c.graphs {
		if reached, err := d.Reached(graph.replayed); !reached && err == nil { // A lost context runs nothing more.
			return true
		}
	}
	return false
}

// Captured reports whether a CUDA graph has one of its calls.
func (c *Comm) Captured() bool {
	if d := c.Device(); d != nil {
		d.SweepNow() // notices graphs that have been destroyed
	}
	return c.HasGraphs()
}

// Freed reports whether a destroyed Comm holds nothing any more, nor its GPU if it was the last there.
func (c *Comm) Freed() bool {
	d := c.Device()
	if d == nil {
		return true
	}
	d.SweepNow()
	c.Mu.Lock()
	defer c.Mu.Unlock()
	return c.freed
}

// TotalAllocated is the bytes of GPU memory that its clients hold, and that all communicators on its GPU share.
func (c *Comm) TotalAllocated() (bytes int) {
	d := c.Device()
	if d == nil {
		return 0
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, client := range c.Clients() {
		bytes += client.Allocated()
	}
	if !d.closed {
		bytes += d.Engine.Allocated()
	}
	return bytes
}
