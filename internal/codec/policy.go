package codec

import (
	"math"
	"sync"
	"sync/atomic"
	"time"
)

// Mode is the value of GOCCL_COMPRESSION.
type Mode uint8

// The modes.
const (
	Auto Mode = iota // while the link is slower than the codec, and the data shrinks
	On               // whenever the data shrinks
	Off
)

const (
	// leastLen is the size below which the codes' tables take most of the gain.
	leastLen = 1 << 10

	// mostSkipped is the longest run of frames that are not tried, after several that did not shrink.
	mostSkipped = 31

	// headroom is how many times as fast as its link the encoder must be. Its thread also decodes, encrypts, decrypts and reduces.
	headroom = 4

	// assumedSpeed is the encoder's, in bytes a second, on a slow core.
	assumedSpeed = 600e6
)

// bestSpeed has the bits of the encoder's speed in this process. It is the best of late, since a thread that was interrupted seems slow.
var bestSpeed atomic.Uint64

func encoderSpeed() float64 { return max(math.Float64frombits(bestSpeed.Load()), assumedSpeed) }

// Policy chooses which of one link's frames to compress. One goroutine at a time may call Compress, and any may call the rest.
type Policy struct {
	Mode      Mode
	linkSpeed atomic.Uint64 // the bits of a float64
	saved     atomic.Uint64

	toSkip, pause int // in frames
}

// SetLinkSpeed gives the most bytes a second that the link can carry. Until then, it counts as fast.
func (p *Policy) SetLinkSpeed(speed float64) { p.linkSpeed.Store(math.Float64bits(speed)) }

// LinkSpeed returns what was set, or 0.
func (p *Policy) LinkSpeed() float64 { return math.Float64frombits(p.linkSpeed.Load()) }

// Saved is how many bytes fewer the link has had to carry.
func (p *Policy) Saved() uint64 { return p.saved.Load() }

// Wants reports whether Compress might encode so many bytes.
func (p *Policy) Wants(n int) bool {
	if n < leastLen || p.Mode != Auto {
		return n >= leastLen && p.Mode == On
	}
	speed := p.LinkSpeed()
	return speed > 0 && headroom*speed < encoderSpeed()
}

var buffers = sync.Pool{New: func() any { return new([2 * MaxLen]byte) }}

// Compress reports whether the data is worth sending as an encoding. If so, it has passed that to use, which must not keep it.
func (p *Policy) Compress(data []byte, use func(encoded []byte)) bool {
	if !p.Wants(len(data)) {
		return false
	}
	if p.toSkip > 0 {
		p.toSkip--
		return false
	}
	buffer := buffers.Get().(*[2 * MaxLen]byte)
	defer buffers.Put(buffer)
	began := time.Now()
	encoded := Encode(buffer[:0], data)
	if len(encoded) > len(data)-len(data)/32 {
		if p.Mode == Auto {
			p.toSkip, p.pause = p.pause, min(2*p.pause+1, mostSkipped)
		}
		return false
	}
	if 2*len(encoded) > len(data) { // Zeros are much faster than gradients, and would flatter it.
		bestSpeed.Store(math.Float64bits(max(0.99*encoderSpeed(), float64(len(data))/max(time.Since(began), time.Microsecond).Seconds())))
	}
	p.pause = 0
	p.saved.Add(uint64(len(data) - len(encoded)))
	use(encoded)
	return true
}
