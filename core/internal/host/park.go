package host

// Each pass of the engine looks at every active communicator. If thousands had a call that waits, every step of any one call
// would pay for all of them. So beyond a few, a communicator that cannot move is parked: it leaves the active list until a frame
// arrives for it or it is given another call. No frame announces room in a link, so those that wait for room take turns to try
// again.

const (
	// parkAbove is how many communicators may be active before those that cannot move are parked.
	parkAbove = 8

	// On behalf of parked communicators, a pass polls portsPerPass links for up to framesPerPort frames each.
	portsPerPass, framesPerPort = 4, 16
)

// busy reports whether any call may be unfinished.
func (e *Engine) busy() bool { return len(e.active) > 0 || e.parked > 0 }

// activate adds c to the active list, which must not have it.
func (c *Comm) activate() {
	c.listed = true
	c.engine.active = append(c.engine.active, c)
}

func (c *Comm) unpark() {
	e := c.engine
	c.activate()
	c.parked = false
	e.parked--
	if e.parked == 0 {
		e.retryAll() // only to empty the queue
	}
}

// markChanged tells c that something has changed which may let its calls move.
func (c *Comm) markChanged() {
	c.changed = true
	if c.parked {
		c.unpark()
	}
}

// park is called for a communicator that a pass is dropping from the active list. No waiting driver will look at it, so it
// alerts the monitor and starts the timers now.
func (c *Comm) park() {
	e := c.engine
	c.parked = true
	e.parked++
	c.Stalled()
	c.startLeadTimers(uptime())
	if !c.queuedForRoom && c.needsRoom() {
		c.queuedForRoom = true
		e.needRoom.push(c)
	}
}

// needsRoom reports whether a call that has just failed to move has something to send.
func (c *Comm) needsRoom() bool {
	if c.lacksRoom {
		return true
	}
	for _, ch := range c.busy {
		for stage := range ch.stages {
			if stage != filling && ch.stages[stage].len() > 0 {
				return true
			}
		}
	}
	return false
}

// pollForParked does a bounded amount of work for parked communicators, and activates those that it may have helped.
func (e *Engine) pollForParked() {
	for range min(len(e.ports), portsPerPass) {
		e.nextPort = (e.nextPort + 1) % len(e.ports)
		for taken := 0; taken < framesPerPort && e.poll(e.ports[e.nextPort]); {
			taken++
		}
	}
	if e.needRoom.len() > 0 {
		e.retryOne()
	}
}

func (e *Engine) retryOne() {
	c := e.needRoom.pop()
	c.queuedForRoom = false
	c.markChanged()
}

// retryAll activates every communicator that waits for room. A driver must not sleep before they have all tried.
func (e *Engine) retryAll() {
	for e.needRoom.len() > 0 {
		e.retryOne()
	}
}
