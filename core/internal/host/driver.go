package host

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"goccl/internal/clock"
	"goccl/internal/cpu"
)

// A driver with nothing to do first spins, then yields its core between polls, and then sleeps.
const (
	spinPolls = 24 // a few microseconds, unless the core is crowded

	// yieldFor is how long a driver yields before it sleeps. It is longer than a sleeper takes to wake, or two ranks would
	// take turns to fall asleep. Connect multiplies it by the number of ranks on a core, so that each gets its turn first.
	yieldFor = 400 * time.Microsecond

	// A yield that takes this long has run another thread.
	crowdedYield = 4 * time.Microsecond

	contextEvery = 100 * time.Millisecond // how often a waiting driver calls ctx.Err
	longestSleep = 300 * time.Millisecond // bounded, because a peer can be killed halfway through ringing the doorbell
	clockEvery   = 64                     // a driver that keeps moving data reads the clock once in so many passes
)

// Start begins a group of tasks, which then advance in the background.
func Start(tasks []*Task) {
	for _, t := range tasks {
		t.start()
	}
}

func (t *Task) start() {
	d := driver{Engine: t.comm.engine, locked: true}
	d.lock()
	defer d.leave()
	t.comm.submit(t)
	if t.small() { // cheaper than handing it over
		t.comm.advance()
	}
	if !t.Done() {
		t.comm.Stalled()
	}
}

// Run is Start and Wait in one. The calling thread does the work, so the background goroutine is not woken.
func Run(ctx context.Context, tasks []*Task) error {
	if runMessagesFast(tasks) {
		return nil
	}
	e := tasks[0].comm.engine
	for _, t := range tasks {
		if t.comm.engine != e { // one thread stands for several ranks
			t.start()
		}
	}
	if err := e.drive(ctx, tasks); err != nil {
		return err
	}
	return Wait(ctx, tasks)
}

// Wait returns nil once the tasks have finished, well or not. If ctx ends first it returns ctx's error, and the tasks go on.
func Wait(ctx context.Context, tasks []*Task) error {
	for i, t := range tasks {
		if !t.Done() {
			if err := t.comm.engine.drive(ctx, tasks[i:]); err != nil {
				return err
			}
		}
	}
	return nil
}

// drive makes the calling thread a driver until those of the tasks that belong to this engine have finished. It first submits
// any that have not been submitted.
func (e *Engine) drive(ctx context.Context, tasks []*Task) error {
	d := driver{Engine: e, locked: true}
	e.lock()
	e.waiters++
	defer d.leave(tasks...)
	for _, t := range tasks {
		if t.comm.engine == e {
			t.waiters++
			if !t.submitted {
				t.comm.submit(t)
			}
		}
	}
	recorded := false
	for _, t := range tasks {
		d.current = t
		for t.comm.engine == e && !t.Done() {
			if !recorded && d.mayBlock() {
				recorded = true
				e.recordThread(tasks)
			}
			if err := d.iterate(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

func (e *Engine) stopWaiting(tasks []*Task) {
	e.waiters--
	for _, t := range tasks {
		if t.comm.engine == e {
			t.waiters--
			if !t.Done() {
				t.leftAt = uptime()
			}
		}
	}
}

// mayBlock reports whether the driver has waited for longer than a spin, or its next iteration may take long.
func (d *driver) mayBlock() bool {
	return d.idleSince != 0 || d.asleepSince != 0 || d.waiters > maxDrivers || d.passes >= clockEvery
}

// recordThread notes on the tasks that this thread waits for them. The monitor uses that to find cycles of waits.
func (e *Engine) recordThread(tasks []*Task) {
	id := int32(unix.Gettid())
	for _, t := range tasks {
		if t.comm.engine == e && t.threads[0] != id {
			t.threads = [2]int32{id, t.threads[0]}
		}
	}
}

// driveInBackground advances calls for which no thread waits, until the engine is closed.
func (e *Engine) driveInBackground() {
	defer close(e.stopped)
	driveWhileNeeded := func() {
		d := driver{Engine: e, locked: true}
		e.lock()
		defer d.leave()
		for e.busy() && e.waiters == 0 {
			_ = d.iterate(context.Background())
		}
	}
	for range e.wake {
		driveWhileNeeded()
	}
}

// driver is the state of one goroutine while it runs the engine's loop.
type driver struct {
	*Engine
	current       *Task // the one that its caller waits for now; nil in the background
	locked        bool
	passive       bool          // it has changed nothing that another driver waits for, so it wakes nobody when it leaves
	yields        bool          // it is counted in yieldingDrivers
	passes, polls int           // passes that moved data; passes in a row that did not
	idleSince     time.Duration // the uptime at which it began to yield, or zero
	askContextAt  time.Duration // the uptime at which it next calls ctx.Err
}

var epoch = time.Now()

// uptime is the clock for spinning and sleeping. Timeouts do not use it, because it goes on while the process is stopped.
func uptime() time.Duration { return time.Since(epoch) }

// iterate is the body of the engine's loop. It makes one pass, and if nothing moved it spins, yields or sleeps.
func (d *driver) iterate(ctx context.Context) error {
	switch {
	case d.pass():
		d.polls, d.idleSince, d.asleepSince = 0, 0, 0
		d.passes++
		if d.passes%clockEvery == 0 {
			d.alertWatchdogs(false) // some calls may be stuck while others keep the engine awake
		} else if d.wanted.Load() == 0 {
			return nil
		}
		d.unlock()
	case d.asleepSince != 0:
		return d.block(ctx)
	case d.polls < spinPolls && !d.crowded && d.wanted.Load() == 0:
		d.polls++
		cpu.Pause()
		return nil
	case d.waiters-d.sleepers <= maxDrivers && (d.idleSince == 0 || uptime()-d.idleSince < d.yieldLimit):
		return d.yieldCore(ctx)
	default:
		return d.block(ctx)
	}
	return d.resume(ctx, uptime())
}

// block sleeps on the doorbell. If there are enough other drivers, it leaves the work to them and waits for its own task.
func (d *driver) block(ctx context.Context) error {
	if d.current != nil && (d.sleepers >= maxDrivers || d.waiters-d.sleepers > maxDrivers) {
		err := d.follow(ctx)
		d.relock()
		return err
	}
	d.sleep(ctx)
	return d.resume(ctx, uptime())
}

// yieldCore lets other threads use the core and the engine's lock for a moment.
func (d *driver) yieldCore(ctx context.Context) error {
	before := uptime()
	if d.idleSince == 0 {
		d.idleSince = before
		for _, c := range d.active {
			c.startLeadTimers(before)
		}
	}
	d.unlock()
	if !d.yields {
		d.yields = true
		yieldingDrivers.Add(1)
	}
	yield()
	after := uptime()
	err := d.resume(ctx, after)
	d.crowded = after-before > crowdedYield
	return err
}

// sleep looks for work once more, and then waits for the doorbell. It returns without the engine's lock.
func (d *driver) sleep(ctx context.Context) {
	token := d.doorbell.Arm()
	swept := d.sweep()
	d.retryAll()
	if d.pass() || swept || !d.busy() {
		d.polls, d.idleSince, d.asleepSince = 0, 0, 0
		d.unlock()
		return
	}
	now := uptime()
	if d.asleepSince == 0 {
		d.asleepSince = now
	}
	d.alertWatchdogs(true)
	limit := min(max(now-d.asleepSince, contextEvery), longestSleep)
	if left, limited := clock.Remaining(ctx); limited {
		limit = min(limit, left)
	}
	d.sleepers++
	d.unlock()
	for _, network := range d.networks {
		network.Watch()
	}
	d.doorbell.Wait(token, limit)
	d.relock()
	d.sleepers--
	d.unlock()
}

// alertWatchdogs has the monitor watch every communicator that has a waiting call, and wakes the targets of stuck puts.
func (e *Engine) alertWatchdogs(idle bool) {
	for _, c := range e.active {
		c.Stalled()
		c.wakeStuckTargets(idle)
	}
	for _, c := range e.needRoom.all() {
		if c.parked {
			c.wakeStuckTargets(idle)
		}
	}
}

func (d *driver) unlock() {
	d.locked = false
	d.mu.Unlock()
}

// relock takes the lock after all who are waiting for it. sync.Mutex alone would let a spinning driver keep them out for a
// millisecond.
func (d *driver) relock() {
	for d.wanted.Load() > 0 {
		runtime.Gosched() // the goroutine that is next may need this processor
		yield()
	}
	d.lock()
	d.locked = true
}

// resume asks ctx whether to go on, and takes the lock again. ctx.Err may run the user's code, so it is asked seldom.
func (d *driver) resume(ctx context.Context, now time.Duration) (err error) {
	if d.askContextAt == 0 {
		d.askContextAt = now + contextEvery
	}
	if left, limited := clock.Remaining(ctx); limited && left <= 0 {
		err = context.DeadlineExceeded
	} else if now >= d.askContextAt {
		d.askContextAt, err = now+contextEvery, ctx.Err()
	}
	d.relock()
	return err
}

// leave unlocks the engine, and makes sure that somebody drives what is unfinished. It must be deferred, because it also
// recovers from a panic in the engine.
func (d *driver) leave(awaited ...*Task) {
	if !d.locked { // the panic is ctx's own, and goes on to the caller
		d.lock()
	} else if value := recover(); value != nil {
		d.failAllAfterPanic(value)
	}
	if len(d.unflushed) > 0 {
		d.flush()
	}
	if awaited != nil {
		d.stopWaiting(awaited)
	}
	d.stopYielding()
	if !d.passive && d.hasUnfinished() {
		d.wakeAnotherDriver()
	}
	d.mu.Unlock()
}

func (d *driver) stopYielding() {
	if d.yields {
		d.yields = false
		yieldingDrivers.Add(-1)
	}
}

func (e *Engine) hasUnfinished() bool {
	for _, c := range e.active {
		if c.unfinished > 0 {
			return true
		}
	}
	return e.parked > 0
}

// wakeAnotherDriver wakes the sleeping drivers or, if no thread is waiting, the background goroutine.
func (e *Engine) wakeAnotherDriver() {
	e.wakeSleepers()
	if e.waiters == 0 {
		select {
		case e.wake <- struct{}{}:
		default:
		}
	}
}

// yieldingDrivers counts this process's drivers that have had to wait for longer than a spin. processors is GOMAXPROCS.
var yieldingDrivers, processors atomic.Int32

// yield offers the core to other threads and, if drivers could fill Go's processors, to other goroutines.
func yield() {
	if yieldingDrivers.Load() >= processors.Load() {
		runtime.Gosched()
	}
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
}
