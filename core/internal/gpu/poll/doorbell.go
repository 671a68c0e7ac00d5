package poll

import (
	"context"
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const futexWait, futexWake = 0, 1

// Doorbell is a futex in memory that processes share. Its low bit says that somebody may be asleep, and ringing adds one.
type Doorbell struct{ word atomic.Uint32 }

// Ring wakes every sleeper. It makes no system call if there is none.
func (d *Doorbell) Ring() {
	word := d.word.Load()
	if word&1 == 0 {
		return
	}
	disarmed := d.word.CompareAndSwap(word, word+1)
	if disarmed {
		_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&d.word)), futexWake, math.MaxInt32)
	}
}

// Armed reports whether somebody may be asleep.
func (d *Doorbell) Armed() bool { return d.word.Load()&1 != 0 }

// SleepWhile sleeps until the doorbell rings, for at most limit, unless idle is false. Whoever makes idle false must ring
// afterwards. When ctx ends, ring is called on another goroutine, perhaps after SleepWhile has returned. The result is ctx's error.
func (d *Doorbell) SleepWhile(ctx context.Context, limit time.Duration, idle func() bool, ring func()) error {
	limit, err := withinDeadline(ctx, limit)
	if err != nil {
		return err
	}
	armed := d.word.Or(1) | 1 // before the last look, so that no ring is missed
	defer context.AfterFunc(ctx, ring)()
	if idle() {
		timeout := unix.NsecToTimespec(int64(limit))
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&d.word)), futexWait, uintptr(armed),
			uintptr(unsafe.Pointer(&timeout)), 0, 0)
	}
	return ctx.Err()
}
