package tcp

// This file sends lent frames. A goroutine writes them, so that the link's user can receive meanwhile: the kernel's copy, and TLS, take
// a core in each direction.

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/transport"
)

// writerLinger is how long the writer polls for more before it sleeps. It spans the gaps between the steps of a collective.
const writerLinger = 300 * time.Microsecond

// writer serves all of a network's links.
type writer struct {
	start sync.Once
	kicks chan struct{}
	due   atomic.Bool // links is not empty

	mu    sync.Mutex // taken after a link's
	links []*link    // each has handedOver set
}

// hasSpareCores reports whether a writer would run beside the link's user, and not in its place.
func hasSpareCores() bool { return min(runtime.NumCPU(), runtime.GOMAXPROCS(0)) >= 4 }

func (l *link) Lend(h transport.Header, from unsafe.Pointer, n int) bool {
	if n < batchBytes || !l.network.usesWriter || l.compression.Wants(n) {
		slot, ok := l.Reserve(n)
		if ok {
			l.SendFrom(h, slot, from, n)
		}
		return ok
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.lent >= lentFrames || l.hasTooManyFrames() {
		return false
	}
	l.enqueue(prefix{header: h, length: uint32(n)}, outgoing{transport.NewHeapSlot(0), unsafe.Slice((*byte)(from), n)})
	l.flush()
	return true
}

func (l *link) Recall() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	for i, frame := range l.frames {
		if frame.lent == nil {
			continue
		}
		own := outgoing{slot: transport.NewHeapSlot(len(frame.lent))}
		*prefixOf(own.slot) = *prefixOf(frame.slot)
		copy(onWire(own.slot)[prefixSize:], frame.lent)
		if i >= l.left {
			l.count(own, +1)
			l.count(frame, -1)
		}
		transport.FreeHeapSlot(frame.slot)
		l.frames[i] = own
	}
}

// handOver has the writer empty the link's queue. Nobody else writes until it is through. It needs l.mu.
func (l *link) handOver() {
	w := &l.network.writer
	l.handedOver = true
	w.start.Do(func() { l.network.spawn(l.network.write) })
	w.mu.Lock()
	w.links = append(w.links, l)
	w.due.Store(true)
	w.mu.Unlock()
	select {
	case w.kicks <- struct{}{}:
	default:
	}
}

// write gives each link a system call in turn.
func (n *Network) write() {
	w := &n.writer
	var links []*link
	for workedAt := time.Now(); ; {
		switch {
		case w.due.Load():
			w.mu.Lock()
			links, w.links = w.links, links[:0]
			w.due.Store(false)
			w.mu.Unlock()
			for _, l := range links {
				l.writeOnce()
			}
			clear(links)
			n.doorbell.Ring()
			workedAt = time.Now()
		case time.Since(workedAt) < writerLinger:
			_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		default:
			select {
			case <-w.kicks:
			case <-n.ctx.Done():
				return
			}
		}
	}
}

// writeOnce leaves l.mu free during the system call, so that the link's user can queue more.
func (l *link) writeOnce() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.canWrite() {
		p, parts := l.out[l.writing], l.batch()
		l.writeMu.Lock()
		l.mu.Unlock()
		taken, err := p.write(parts)
		l.writeMu.Unlock()
		l.mu.Lock()
		if slices.Contains(l.out, p) { // or the streams have been replaced meanwhile
			l.wrote(p, taken, err)
		}
	}
	l.handedOver = false
	l.flush()
}
