package tcp

// This file measures a link, on a set of connections that is made for that alone. It is made as any other is, so it takes the same
// cables, or the same relay.

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/transport"
)

const (
	// Data flows for so many round trips, which TCP needs to reach its speed, but within these limits.
	measuredTrips                     = 14
	shortestTransfer, longestTransfer = 40 * time.Millisecond, 2 * time.Second
	mostMeasuredBytes                 = 32 << 20

	pings = 2
)

// Measurement is of the direction towards the peer.
type Measurement struct {
	Speed     float64 // bytes a second; 0 if it was not asked for
	RoundTrip time.Duration
	Dialed    bool // this end could dial the peer
}

// measurer is a call of Measure.
type measurer struct {
	withSpeed bool
	result    chan Measurement
}

// Measure returns once it has reached the peer of one of the network's links, or says what it has tried when ctx ends. The peer must
// have the link too.
func (n *Network) Measure(ctx context.Context, to transport.Remote, withSpeed bool) (Measurement, error) {
	l, m := to.(*link), &measurer{withSpeed, make(chan Measurement, 1)}
	l.measureMu.Lock()
	defer l.measureMu.Unlock()
	l.mu.Lock()
	l.measurer = m
	l.startSearch(measures, 0)
	l.mu.Unlock()
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.measurer = nil
		l.endSearch(measures)
	}()
	select {
	case result := <-m.result:
		return result, nil
	case <-ctx.Done():
		l.mu.Lock()
		defer l.mu.Unlock()
		return Measurement{}, l.whyNotFound(l.searches[measures])
	}
}

func (l *link) measureOn(s set) error {
	defer s.reset()
	l.mu.Lock()
	m := l.measurer
	l.measurer = nil // Both ends may have dialed.
	l.endSearch(measures)
	l.mu.Unlock()
	if m == nil {
		return errNotNeeded
	}
	l.noteHowReached(s)
	ctx, cancel := clock.WithTimeout(l.network.ctx, handshake.Timeout)
	defer cancel()
	result := Measurement{Dialed: s[0].route.IsValid(), RoundTrip: time.Hour}
	err := s.during(ctx, func() error { return s.measure(&result, m.withSpeed) })
	if err == nil {
		l.cannotDial.Store(!result.Dialed)
		m.result <- result
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.measureMu.TryLock() { // Measure still waits.
		l.measurer = m
		l.startSearch(measures, 0)
		return err
	}
	l.measureMu.Unlock()
	return err
}

func (s set) measure(result *Measurement, withSpeed bool) error {
	for range pings {
		sent := time.Now()
		if err := s[0].ask(agreed, new(uint8)); err != nil {
			return err
		}
		result.RoundTrip = min(result.RoundTrip, time.Since(sent))
	}
	if !s[0].Relayed { // The kernel's figure leaves out the time that a busy host takes to answer.
		result.RoundTrip = min(result.RoundTrip, s[0].roundTrip())
	}
	if !withSpeed {
		return nil
	}
	if err := s[0].send(min(max(measuredTrips*result.RoundTrip, shortestTransfer), longestTransfer)); err != nil {
		return err
	}
	var writing sync.WaitGroup
	defer writing.Wait()
	defer s.reset()
	for _, c := range s {
		writing.Go(func() {
			for zeros := make([]byte, turnBytes); ; {
				if _, err := c.Write(zeros); err != nil {
					return
				}
			}
		})
	}
	return s[0].receive(&result.Speed)
}

// arrivals is the bytes that had come at each of several times.
type arrivals struct {
	mu    sync.Mutex
	times []time.Time
	total []int
	full  chan struct{}
}

func (a *arrivals) add(bytes int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.times, a.total = append(a.times, time.Now()), append(a.total, a.total[len(a.total)-1]+bytes)
	if a.total[len(a.total)-1] >= mostMeasuredBytes {
		notify(a.full)
	}
}

// speed leaves out the first half of the time, in which TCP was still speeding up, or a token bucket had a burst to give.
func (a *arrivals) speed() float64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	end, last, first := time.Now(), len(a.times)-1, 0
	for first < last-1 && a.times[first+1].Sub(a.times[0]) < end.Sub(a.times[0])/2 {
		first++
	}
	return float64(max(a.total[last]-a.total[first], 1)) / end.Sub(a.times[first]).Seconds()
}

func (n *Network) beMeasuredOn(s set) error {
	ctx, cancel := clock.WithTimeout(n.ctx, handshake.Timeout)
	defer cancel()
	defer s.reset()
	return s.during(ctx, func() error {
		for range pings {
			if err := s[0].receive(new(uint8)); err != nil {
				return err
			}
			if err := s[0].send(agreed); err != nil {
				return err
			}
		}
		var length time.Duration
		if err := s[0].receive(&length); err != nil {
			return err
		}
		return s.timeArrivals(min(length, longestTransfer))
	})
}

// timeArrivals reads until the peer has had its answer, and has hung up.
func (s set) timeArrivals(length time.Duration) error {
	a := &arrivals{times: []time.Time{time.Now()}, total: []int{0}, full: make(chan struct{}, 1)}
	var reading sync.WaitGroup
	defer reading.Wait()
	for _, c := range s {
		reading.Go(func() {
			defer notify(a.full)
			for buffer := make([]byte, turnBytes); ; {
				n, err := c.Read(buffer)
				if err != nil {
					return
				}
				a.add(n)
			}
		})
	}
	timer := time.NewTimer(length)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-a.full:
	}
	return errors.WithStack(s[0].send(a.speed()))
}

// reset closes the connections, and drops what they have yet to send.
func (s set) reset() {
	for _, c := range s {
		_ = c.socket.(*net.TCPConn).SetLinger(0) // It fails only if the socket is closed already.
	}
	s.abort()
}
