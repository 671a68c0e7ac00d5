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

// A driver with nothing to do spins, then offers its core between looks, then sleeps.
const (
	spinLooks = 24 // a few microseconds, unless the core is crowded

	// Longer than a sleeper takes to wake, or two ranks would take turns to fall asleep. Where ranks share a core it is
	// that long for each, or all would sleep before the last had had its turn.
	yieldFor = 400 * time.Microsecond

	// A yield that takes this long ran another thread.
	crowdedYield = 4 * time.Microsecond

	contextEvery = 100 * time.Millisecond
	longestSleep = 300 * time.Millisecond // a peer can be killed halfway through ringing the bell
	clockEvery   = 64                     // passes that moved data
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

// Run is Start and Wait, without the hand-over to the background.
func Run(ctx context.Context, tasks []*Task) error {
	if sprintMessages(tasks) {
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

// Wait returns when the tasks have finished, well or not, or with ctx's error, and then they go on.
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

// drive submits those of the tasks that are this engine's, if need be, and works until they have finished.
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
			if !recorded && d.mayRest() {
				recorded = true
				e.recordThread(tasks)
			}
			if err := d.turn(ctx); err != nil {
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

// mayRest reports whether the driver has waited for longer than a spin, or its next turn may be a long one.
func (d *driver) mayRest() bool {
	return d.idleSince != 0 || d.asleepSince != 0 || d.waiters > maxDrivers || d.passes >= clockEvery
}

// recordThread notes on the tasks that this thread waits for them.
func (e *Engine) recordThread(tasks []*Task) {
	id := int32(unix.Gettid())
	for _, t := range tasks {
		if t.comm.engine == e && t.threads[0] != id {
			t.threads = [2]int32{id, t.threads[0]}
		}
	}
}

func (e *Engine) driveInBackground() {
	defer close(e.stopped)
	shift := func() {
		d := driver{Engine: e, locked: true}
		e.lock()
		defer d.leave()
		for e.busy() && e.waiters == 0 {
			_ = d.turn(context.Background())
		}
	}
	for range e.wake {
		shift()
	}
}

// driver is one goroutine's stay in the engine.
type driver struct {
	*Engine
	current       *Task // the one that its caller waits for now; nil in the background
	locked        bool
	onlooker      bool // it changed nothing that another driver waits for
	lingers       bool // it is counted in lingering
	passes, looks int
	idleSince     time.Duration // on the clock; zero until it is needed
	askContextAt  time.Duration
}

var epoch = time.Now()

// uptime paces drivers. It is no timeout's clock, since it goes on while the process is stopped.
func uptime() time.Duration { return time.Since(epoch) }

// turn makes one pass, and waits a little if nothing moved.
func (d *driver) turn(ctx context.Context) error {
	switch {
	case d.pass():
		d.looks, d.idleSince, d.asleepSince = 0, 0, 0
		d.passes++
		if d.passes%clockEvery == 0 {
			d.alertWatchdogs(false) // some calls may be stuck while others keep the engine awake
		} else if d.wanted.Load() == 0 {
			return nil
		}
		d.unlock()
	case d.asleepSince != 0:
		return d.rest(ctx)
	case d.looks < spinLooks && !d.crowded && d.wanted.Load() == 0:
		d.looks++
		cpu.Pause()
		return nil
	case d.waiters-d.sleepers <= maxDrivers && (d.idleSince == 0 || uptime()-d.idleSince < d.patience):
		return d.offerCore(ctx)
	default:
		return d.rest(ctx)
	}
	return d.resume(ctx, uptime())
}

// rest sleeps on the bell, or follows if there are enough other drivers.
func (d *driver) rest(ctx context.Context) error {
	if d.current != nil && (d.sleepers >= maxDrivers || d.waiters-d.sleepers > maxDrivers) {
		err := d.follow(ctx)
		d.relock()
		return err
	}
	d.sleep(ctx)
	return d.resume(ctx, uptime())
}

func (d *driver) offerCore(ctx context.Context) error {
	before := uptime()
	if d.idleSince == 0 {
		d.idleSince = before
		for _, c := range d.active {
			c.stampCollectives(before)
		}
	}
	d.unlock()
	if !d.lingers {
		d.lingers = true
		lingering.Add(1)
	}
	yield()
	after := uptime()
	err := d.resume(ctx, after)
	d.crowded = after-before > crowdedYield
	return err
}

// sleep returns unlocked.
func (d *driver) sleep(ctx context.Context) {
	ticket := d.bell.Arm()
	swept := d.sweep()
	d.retryAll()
	if d.pass() || swept || !d.busy() {
		d.looks, d.idleSince, d.asleepSince = 0, 0, 0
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
	d.bell.Wait(ticket, limit)
	d.relock()
	d.sleepers--
	d.unlock()
}

func (e *Engine) alertWatchdogs(idle bool) {
	for _, c := range e.active {
		c.Stalled()
		c.knockIfStuck(idle)
	}
	for _, c := range e.needRoom.all() {
		if c.parked {
			c.knockIfStuck(idle)
		}
	}
}

func (d *driver) unlock() {
	d.locked = false
	d.mu.Unlock()
}

// relock goes to the back of the queue: sync.Mutex would let a spinning driver keep others out for a millisecond.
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

// leave unlocks, and sees to it that somebody drives what is unfinished. It must be deferred.
func (d *driver) leave(awaited ...*Task) {
	if !d.locked { // the panic is ctx's own, and goes on to the caller
		d.lock()
	} else if value := recover(); value != nil {
		d.collapse(value)
	}
	if len(d.unflushed) > 0 {
		d.flush()
	}
	if awaited != nil {
		d.stopWaiting(awaited)
	}
	d.stopLingering()
	if !d.onlooker && d.hasUnfinished() {
		d.handOver()
	}
	d.mu.Unlock()
}

func (d *driver) stopLingering() {
	if d.lingers {
		d.lingers = false
		lingering.Add(-1)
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

func (e *Engine) handOver() {
	e.rouse()
	if e.waiters == 0 {
		select {
		case e.wake <- struct{}{}:
		default:
		}
	}
}

// lingering counts this process's drivers that have had to wait for longer than a spin.
var lingering, processors atomic.Int32

// yield offers the core to other threads and, if drivers could fill Go's processors, to other goroutines.
func yield() {
	if lingering.Load() >= processors.Load() {
		runtime.Gosched()
	}
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
}
