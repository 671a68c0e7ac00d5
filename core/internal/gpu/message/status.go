package message

// This file tells the monitor of the messages. Nothing here makes a driver call.

import (
	"slices"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/internal/clock"
)

// Waiting also fails the communicator if a kernel has found a message that does not fit its receive.
func (c *Comm) Waiting(out []call.Waiting) []call.Waiting {
	unsettled := c.connections.Unsettled()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.messages {
		if !m.isUnfinished() && (m.posted || m.graph == nil) {
			continue
		}
		if err := m.fault(); err != nil {
			fault.Go(c.Fail, func() { c.Fail(err) }) // Fail needs Mu, which is held.
		}
		out = append(out, m.describe(unsettled))
	}
	return out
}

// fault returns the reason why an unfinished message can never finish, or nil.
func (m *message) fault() error {
	if m.state == nil {
		return nil
	}
	if m.graph != nil && !m.joined && m.phase() == kernels.Reached {
		return errUnjoined
	}
	bytes, t, found := m.state.report.Stray()
	if !found {
		return nil
	}
	sent := call.Signature{Kind: call.Send, Count: int64(bytes) / int64(t.Size()), Type: t, Root: int32(m.Rank), Tag: m.Tag, CUDA: true}
	return call.Mismatch(m.Record, call.Record{Signature: sent, Rank: int(m.Root)})
}

// waited is kernels.Report.Waited.
func (m *message) waited() (question uint32, unmoved, waited bool) {
	if m.phase() != kernels.Reached {
		return 0, false, false
	}
	return m.state.report.Waited(m.argument.ID)
}

func (m *message) describe(unsettled []int) call.Waiting {
	const idBits = 36 // Above them, each replay gets an id of its own.
	c, peer := m.comm, int(m.Root)
	w := call.Waiting{Record: m.Record, ID: call.MessageIDs | m.argument.ID | m.runs()%(1<<20)<<idBits, Timeout: m.timeout}
	question, unmoved, waited := m.waited()
	w.Queued, w.Granted = m.posted && m.phase() == kernels.Queued, m.Kind == call.Recv && waited && !unmoved
	needsPeer := slices.Contains(unsettled, peer)
	if m.connected() {
		needsPeer = c.connections.Needs(peer, waited, question)
	}
	if needsPeer && peer != c.Rank {
		w.Peers = []int{peer}
	}
	w.Alone = waited && unmoved || !m.connected()
	if !w.Alone {
		m.alone = clock.Time{}
	} else if m.alone.IsZero() {
		m.alone = clock.Now()
	}
	return w
}

func (c *Comm) finishedIn(dir direction) uint64 {
	if r := c.routes[dir]; r != nil {
		return r.finished
	}
	return 0
}

// Report adds the messages to and from a peer to a status.
func (c *Comm) Report(s *exec.Status, peer int, _ uint64) {
	const mostListed, longAlone = 64, time.Second
	c.mu.Lock()
	defer c.mu.Unlock()
	s.Sent, s.Matched = c.finishedIn(direction{peer, true}), c.finishedIn(direction{peer, false})
	if c.closed {
		return
	}
	for _, m := range c.messages {
		unfinished := m.isUnfinished() // before the count, so that a message is never missed by both
		s.Idle = s.Idle && !unfinished
		if int(m.Root) != peer {
			continue
		}
		if m.Kind == call.Send {
			s.Sent += m.runs()
		} else {
			s.Matched += m.runs()
			s.PendingOthers = s.PendingOthers || unfinished && (m.alone.IsZero() || clock.Since(m.alone) < longAlone)
		}
		alike := func(r call.Record) bool { return r.Kind == m.Kind && r.Tag == m.Tag }
		switch {
		case m.graph == nil && !unfinished || slices.ContainsFunc(s.Messages, alike):
		case len(s.Messages) < mostListed:
			s.Messages = append(s.Messages, m.Record)
		default:
			s.PendingSends = true
		}
	}
}

// Correspondents lists the ranks to which messages have gone.
func (c *Comm) Correspondents() (ranks []int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for dir := range c.routes {
		if dir.sends {
			ranks = append(ranks, dir.peer)
		}
	}
	slices.Sort(ranks)
	return ranks
}

// Stuck reports whether a replay has been in one message since it was last asked.
func (c *Comm) Stuck() (stuck bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.messages {
		before := m.stuckIn
		m.stuckIn = 0
		if m.graph != nil && m.isUnfinished() {
			m.stuckIn = m.runs() + 1
		}
		stuck = stuck || before != 0 && before == m.stuckIn
	}
	return stuck
}
