package message

// This file moves the messages that have been posted without a launch that waits for them.

import (
	"context"
	"slices"
	"time"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/poll"
	"goccl/core/internal/gpu/rounds"
)

const (
	// A background launch waits so long for more to do, unless other processes need the GPU.
	backgroundLinger = 500 * time.Microsecond

	// The goroutine looks at the messages this often even if no bell rings, and far more often while a connection is being made.
	lookEvery, lookForConnectionsEvery = 250 * time.Millisecond, 100 * time.Microsecond
)

// started is the unfinished messages of all communicators on a GPU. The device's lock guards it.
type started struct {
	messages []*message
	unjoined int // of the eager ones, as counted in Device.BackgroundCalls
	moving   bool
	table    table
}

func startedOn(d *device.Device) *started { return device.StateOf[started](d) }

func (s *started) add(d *device.Device, messages []*message) {
	s.messages = append(s.messages, messages...)
	s.reap(d)
	if messages[0].graph == nil && !s.moving {
		s.moving = true
		fault.Go(d.FailAll, func() { s.moveInBackground(d) })
	}
}

// reap drops the messages that need no other launch. One that is joined stays, since its stream may be far from that join.
func (s *started) reap(d *device.Device) {
	unjoined := 0
	s.messages = slices.DeleteFunc(s.messages, func(m *message) bool {
		if m.graph != nil {
			return m.joined || m.graph.Destroyed()
		}
		over := m.comm.Aborted() || m.currentPhase() == kernels.Over
		if !over && !m.joined {
			unjoined++
		}
		return over
	})
	d.BackgroundCalls += unjoined - s.unjoined
	s.unjoined = unjoined
	s.table.update(s.messages)
}

// others returns the messages that a launch must move beside its own. Only if mayWait is set can it wait for as long as it takes.
// Otherwise it could hold up the work that makes a connection, or that another executor has yet to enqueue.
func (s *started) others(d *device.Device, graph *device.Graph, own []*message) (others []*message, mayWait bool) {
	mayWait = !d.Engine.OwesSteps(false)
	if len(s.messages) == 0 {
		return nil, mayWait
	}
	s.reap(d)
	for _, m := range s.messages {
		if m.joined || (m.graph == nil) != (graph == nil) || graph != nil && m.graph.ID != graph.ID || slices.Contains(own, m) {
			continue
		}
		connected, err := m.connect()
		if err != nil {
			m.comm.Fail(err)
		}
		mayWait = mayWait && connected
		if connected {
			others = append(others, m)
		}
	}
	s.table.update(s.messages)
	return others, mayWait
}

// Started returns the messages that another executor's kernel must move while it waits. If mayWait is not set, an eager kernel must
// not wait for long, and the host must wait instead. It needs a Session.
func Started(d *device.Device, graph *device.Graph) (messages []kernels.Message, mayWait bool) {
	others, mayWait := startedOn(d).others(d, graph, nil)
	messages, _ = list(nil, nil, others)
	return messages, mayWait
}

func (s *started) moveInBackground(d *device.Device) {
	rung, timer := rounds.WakerOf(d).Rung(), time.NewTimer(lookForConnectionsEvery)
	defer timer.Stop()
	for connecting := lookForConnectionsEvery; ; {
		select {
		case <-rung:
		case <-timer.C:
		}
		var l *launch
		more, connected := false, true
		err := d.Do(true, func() error {
			s.reap(d)
			s.moving = slices.ContainsFunc(s.messages, func(m *message) bool { return m.graph == nil })
			more = s.moving
			l, connected = s.launchInBackground(d)
			return nil
		})
		if err != nil || !more { // The device is closed, or the process is exiting.
			return
		}
		if l != nil {
			_ = poll.Until(context.Background(), 5*time.Millisecond, l.isGone) // only its context could make it fail
		}
		connecting = min(connecting+connecting/4, lookEvery)
		if connected {
			connecting = lookForConnectionsEvery
			timer.Reset(lookEvery)
		} else {
			timer.Reset(connecting)
		}
	}
}

// launchInBackground returns nil if no message can move. It reports whether the messages lack only their peers' progress.
func (s *started) launchInBackground(d *device.Device) (l *launch, complete bool) {
	var movable []*message
	complete = true
	for _, m := range s.messages {
		if m.graph != nil {
			continue
		}
		connected, err := m.connect()
		if err != nil {
			m.comm.Fail(err)
		}
		complete = complete && connected
		if connected && m.currentPhase() == kernels.Reached {
			m.comm.knowsGPU(m.route)
			m.comm.connections.KeepPolling()
			movable = append(movable, m)
		}
	}
	s.table.update(s.messages)
	if movable == nil {
		return nil, complete
	}
	l, err := movable[0].comm.move(d, movable)
	if err != nil {
		movable[0].comm.Fail(err)
	}
	return l, complete && l != nil
}

// move enqueues a launch that pauses when nothing moves. The messages may be of any communicators.
func (c *Comm) move(d *device.Device, messages []*message) (*launch, error) {
	stream, err := d.ShortStream()
	if err != nil {
		return nil, err
	}
	c.reap()
	l, err := c.newLaunch(d, nil)
	if l == nil {
		return nil, err
	}
	if err := l.fill(d, nil, messages); err != nil {
		return nil, err
	}
	linger := rounds.Linger
	if c.connections.Waiting() == rounds.InKernel {
		linger = backgroundLinger
	}
	l.keep(1)
	return l, l.enqueued(l.run(d, stream, kernels.Round{Linger: uint32(linger)}))
}

// isGone reports whether the launch has ended, or never will. It needs no lock.
func (l *launch) isGone() bool {
	c := l.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closed || c.connections.Lost() || l.hasEnded()
}
