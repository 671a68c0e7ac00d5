package collnet

// This file is an epoch's work with its servers.

import (
	"sync"
	"sync/atomic"
	"time"

	"goccl/internal/clock"
	"goccl/internal/codec"
)

// uplink is the way to one server during an epoch.
type uplink struct {
	*conn
	inputs   chan *frame // has room for the whole window
	underWay atomic.Int32
	awaited  chan struct{} // has a value when underWay has grown
}

// serve returns when the epoch is over, and every connection is closed.
func (c *Client) serve(epoch uint64, servers []*conn) {
	over := make(chan struct{})
	end := sync.OnceFunc(func() { close(over) })
	uplinks, speeds := make([]*uplink, len(servers)), make([]float64, len(servers))
	for i, conn := range servers {
		if conn != nil {
			speeds[i] = c.speeds[i]
		}
	}
	shares := sharesOf(speeds)
	var running sync.WaitGroup
	for i, conn := range servers {
		if conn == nil {
			continue
		}
		u := &uplink{conn: conn, inputs: make(chan *frame, c.Window), awaited: make(chan struct{}, 1)}
		uplinks[i] = u
		closed := make(chan struct{})
		running.Go(func() { c.writeInputs(u, shares.paceOf(i, c.hostSpeed()), over) })
		running.Go(func() { c.closeIfSilent(u, over, closed) })
		running.Go(func() {
			c.readResults(u)
			u.reset()
			close(closed)
			end()
		})
	}
	c.dispatchTo(func(f *frame) {
		u := uplinks[shares.serverOf(f.position, c.depth)]
		u.underWay.Add(1)
		u.inputs <- f
		notify(u.awaited)
	}, true)
	c.awaitEnd(epoch, over)
	end()
	running.Wait()
	c.dispatchTo(nil, false)
}

func (c *Client) awaitEnd(epoch uint64, over <-chan struct{}) {
	for {
		c.mu.Lock()
		ends := c.leaving || c.wanted > epoch
		c.mu.Unlock()
		if ends {
			return
		}
		select {
		case <-c.changed:
		case <-over:
			return
		case <-c.ctx.Done():
			return
		}
	}
}

// writeInputs leaves any error for readResults to find.
func (c *Client) writeInputs(u *uplink, pace uint64, over <-chan struct{}) {
	setPace(u.tcp, pace)
	_ = u.writeFrame(&frame{head: head{Kind: paceFrame, position: position{Index: pace}}})
	policy := &codec.Policy{Mode: c.compression}
	policy.SetLinkSpeed(c.hostSpeed())
	for {
		select {
		case f := <-u.inputs:
			if u.writeFrame(pack(f, policy)) != nil {
				return
			}
		case <-over:
			_ = u.writeFrame(&frame{head: head{Kind: endFrame}})
			return
		}
	}
}

// readResults goes on after the epoch is over, until the server has sent all that it has.
func (c *Client) readResults(u *uplink) {
	for {
		h, err := u.readHead()
		if err != nil || h.Kind == endFrame {
			return
		}
		if h.Kind == heartbeatFrame {
			continue
		}
		f, err := u.readPayload(h)
		u.underWay.Add(-1)
		if err != nil || !c.accept(f) {
			return
		}
	}
}

// closeIfSilent watches a server only while something is due from it.
func (c *Client) closeIfSilent(u *uplink, over, closed <-chan struct{}) {
	const looks = 4
	defer u.close()
	for heard, silentLooks := u.received.Load(), 0; silentLooks < looks; silentLooks++ {
		if u.underWay.Load() == 0 {
			select {
			case <-u.awaited:
				silentLooks = 0
			case <-over:
			case <-c.ctx.Done():
			}
		}
		if !c.sleep(c.silence/looks, closed) {
			return
		}
		if now := u.received.Load(); now != heard {
			heard, silentLooks = now, -1
		}
	}
}

// sleep reports whether it has lasted to its end.
func (c *Client) sleep(length time.Duration, cut <-chan struct{}) bool {
	timer := clock.NewTimer(length)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-cut:
	case <-c.ctx.Done():
	}
	return false
}
