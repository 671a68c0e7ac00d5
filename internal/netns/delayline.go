package netns

import "time"

const (
	blockSize = 1 << 20
	maxHeld   = 1 << 30 // bytes in a delay line; it drops what comes beyond that
)

// A delayLine holds frames, in order, until they are due. They are read straight into large blocks, which it uses again,
// so that a frame costs neither a copy nor an allocation.
type delayLine struct {
	queue []delayed
	held  int

	block []byte // being filled
	used  int    // of block
	spare [][]byte
}

type delayed struct {
	frame frame
	to    int
	due   time.Time
	frees []byte // a block that no later frame lies in
}

// space returns where to read the next frame. Unless add follows, the next call returns the same.
func (l *delayLine) space() []byte {
	if len(l.block)-l.used < maxFrame {
		if len(l.queue) > 0 {
			l.queue[len(l.queue)-1].frees = l.block
			l.block = l.takeBlock()
		} else if l.block == nil {
			l.block = l.takeBlock()
		}
		l.used = 0
	}
	return l.block[l.used:]
}

func (l *delayLine) takeBlock() []byte {
	if len(l.spare) == 0 {
		return make([]byte, blockSize)
	}
	block := l.spare[len(l.spare)-1]
	l.spare = l.spare[:len(l.spare)-1]
	return block
}

// add queues a frame, which lies either at the start of space or in memory of its own.
func (l *delayLine) add(to int, f frame, due time.Time) {
	if l.held+len(f) > maxHeld {
		return
	}
	if &f[0] == &l.block[l.used] {
		l.used += len(f)
	}
	l.held += len(f)
	l.queue = append(l.queue, delayed{frame: f, to: to, due: due})
}

func (l *delayLine) nextDue() (time.Time, bool) {
	if len(l.queue) == 0 {
		return time.Time{}, false
	}
	return l.queue[0].due, true
}

// release passes on the frames that are due. send must not keep one.
func (l *delayLine) release(now time.Time, send func(to int, f frame)) {
	for len(l.queue) > 0 && !l.queue[0].due.After(now) {
		first := l.queue[0]
		l.queue = l.queue[1:]
		l.held -= len(first.frame)
		send(first.to, first.frame)
		if first.frees != nil {
			l.spare = append(l.spare, first.frees)
		}
	}
}
