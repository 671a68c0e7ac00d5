package clock

import (
	"sync"
	"time"
)

const (
	samplePeriod = 250 * time.Millisecond

	// longestGap is the most that a running process takes from one reading to the next. It allows for a timer that fires late.
	longestGap = samplePeriod + 150*time.Millisecond

	// beforeStop is how long a process is taken to have run between a reading and a stop. It is not zero, so that timeouts also
	// expire in a process that is starved of CPU and always wakes late.
	beforeStop = samplePeriod / 2

	// linger is how long sampling goes on after a call of Now.
	linger = 2 * time.Second
)

// Time is a reading of the clock. It means nothing to another process. The zero Time is earlier than any reading.
type Time struct{ running time.Time }

// IsZero reports whether t was never set.
func (t Time) IsZero() bool { return t.running.IsZero() }

// Add returns the time that is d after t.
func (t Time) Add(d time.Duration) Time { return Time{t.running.Add(d)} }

// Sub returns how long the process ran from u to t.
func (t Time) Sub(u Time) time.Duration { return t.running.Sub(u.running) }

// Before reports whether t is earlier than u.
func (t Time) Before(u Time) bool { return t.running.Before(u.running) }

// After reports whether t is later than u.
func (t Time) After(u Time) bool { return t.running.After(u.running) }

// Now reads the clock. It takes a lock, and allocates only when it has to start sampling.
func Now() Time { return process.read() }

// Since returns how long the process has run since t.
func Since(t Time) time.Duration { return Now().Sub(t) }

// Until returns how long the process has yet to run until t.
func Until(t Time) time.Duration { return t.Sub(Now()) }

var process = clock{now: Time{time.Unix(0, 0)}, sampledAt: time.Now()}

type clock struct {
	mu        sync.Mutex
	now       Time      // the latest reading
	sampledAt time.Time // the system's time at that reading
	usedAt    Time      // the latest reading that was not the sampler's own
	timers    int       // how many are pending
	sampling  bool
	sampler   int // numbers the samplers; one that finds a higher number here has been replaced
}

func (c *clock) read() Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.advance()
	c.usedAt = c.now
	if !c.sampling {
		c.startSampler()
	}
	return c.now
}

// countTimers records that timers have been started or have ended. The caller reads the clock after starting one.
func (c *clock) countTimers(change int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.timers += change
}

// advance brings c.now up to date. If the sampler is overdue, the process was stopped: advance leaves that time out and
// abandons the sampler, and the caller may start another.
func (c *clock) advance() {
	system := time.Now()
	gap := system.Sub(c.sampledAt)
	c.sampledAt = system
	if isFake(system) {
		gap = max(gap, 0)
	} else if c.sampling && gap > longestGap {
		gap = beforeStop
		c.sampling = false
	}
	c.now = c.now.Add(gap)
}

// isFake reports whether a time comes from testing/synctest, which gives no monotonic reading. Each of its bubbles starts at the
// same time in the past and drops the sampler as it ends, so a gap there is no sign of a stop.
func isFake(t time.Time) bool {
	return t == t.Round(0) // Equal would ignore the monotonic reading
}

func (c *clock) startSampler() {
	c.sampling = true
	c.sampler++
	number := c.sampler
	time.AfterFunc(samplePeriod, func() { c.sample(number) })
}

func (c *clock) sample(number int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if number != c.sampler {
		return
	}
	c.advance()
	c.sampling = false
	if c.timers > 0 || c.now.Sub(c.usedAt) < linger {
		c.startSampler()
	}
}
