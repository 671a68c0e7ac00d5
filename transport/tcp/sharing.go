package tcp

// This file shares frames between the paths of a link, by their measured speeds.

import (
	"slices"
	"time"

	"goccl/transport"
)

// path is the outward streams over one cable.
type path struct {
	cable    *cable
	streams  []int
	turn     int
	speed    meter
	chosenAt time.Duration // the link's busy time when the path last got a turn
}

// meter averages a speed over about the last seconds in which there was something to send.
type meter struct {
	value          float64 // bytes a second; 0 until it has seen enough bytes, or has waited long enough for them
	bytes, seconds float64
}

func (m *meter) add(bytes uint64, busy time.Duration) {
	const span = 2.0
	kept := max(1-busy.Seconds()/span, 0)
	m.bytes, m.seconds = kept*m.bytes+float64(bytes), kept*m.seconds+busy.Seconds()
	if m.seconds > 0 && (m.value > 0 || m.bytes >= 2*turnBytes || m.seconds >= span/2) {
		m.value = m.bytes / m.seconds
	}
}

// discountPast makes all that the meter has seen count for one frame. The next frame can then about double the value. Forgetting
// it all would let one burst of a token bucket make a slow path look fast.
func (m *meter) discountPast() { m.bytes, m.seconds = transport.SlotSize, transport.SlotSize/m.value }

// needsProbe reports whether the path has been passed over for so long that its speed may have changed. A frame on a slow path holds up
// the others, so the pause is twenty times what one takes there.
func (p *path) needsProbe(busy time.Duration) bool {
	return p.speed.value > 0 && (busy-p.chosenAt).Seconds() > max(20*transport.SlotSize/p.speed.value, 1)
}

// nextStream chooses the stream for one more turn. The present stream is about to get so many bytes.
func (l *link) nextStream(unwritten int) int {
	p := l.nextPath(unwritten)
	p.turn, p.chosenAt = (p.turn+1)%len(p.streams), l.busy
	return p.streams[p.turn]
}

// nextPath is one that needs a probe, or else the one that would be the first to deliver another frame.
func (l *link) nextPath(unwritten int) *path {
	best := &l.paths[0]
	if len(l.paths) == 1 {
		return best
	}
	least, known := 0.0, !slices.ContainsFunc(l.paths, func(p path) bool { return p.speed.value == 0 })
	for i := range l.paths {
		p := &l.paths[i]
		if p.needsProbe(l.busy) {
			p.speed.discountPast()
			return p
		}
		backlog := float64(transport.SlotSize)
		for _, stream := range p.streams {
			backlog += float64(l.out[stream].backlog())
			if stream == l.filling {
				backlog += float64(unwritten)
			}
		}
		if known {
			backlog /= p.speed.value
		}
		if i == 0 || backlog < least {
			best, least = p, backlog
		}
	}
	return best
}
