package host

// Each pass of the engine looks at every active communicator. If thousands had a call that waits, every step of any one call
// would pay for all of them. So beyond a few, a communicator that cannot move is parked: it leaves the active list until a frame
// arrives for it or it is given another call. No frame announces room in a link, so those that wait for room take turns to try
// again.

const (
	// parkAbove is how many communicators may stay active though they wait.
	parkAbove = 8

	// A pass takes so many frames from each of so many links on behalf of parked communicators.
	portsPerPass, framesPerPort = 4, 16
)

// busy reports whether any call may be unfinished.
func (e *Engine) busy() bool { return len(e.active) > 0 || e.parked > 0 }

// activate has the next pass look at c, which is not listed.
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

// notice tells c that something has changed which may let its calls move.
func (c *Comm) notice() {
	c.changed = true
	if c.parked {
		c.unpark()
	}
}

// park is for a communicator that a pass is dropping from the active list. It does now what a driver does for the active ones
// when it has to wait.
func (c *Comm) park() {
	e := c.engine
	c.parked = true
	e.parked++
	c.Stalled()
	c.stampCollectives(uptime())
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

// tendParked does a bounded amount of work for parked communicators, and activates those that it may have helped.
func (e *Engine) tendParked() {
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
	c.notice()
}

// retryAll activates every communicator that waits for room. A driver must not sleep before they have all tried.
func (e *Engine) retryAll() {
	for e.needRoom.len() > 0 {
		e.retryOne()
	}
}
