package tcp

// This file looks at the kernel's figures for the outward streams, a few times a second while they have data in flight. It finds a path
// that has gone silent, and learns each path's speed, by which frames are shared out.

import (
	"net"
	"time"

	"golang.org/x/sys/unix"

	"goccl/internal/clock"
	"goccl/transport"
)

const (
	lookEvery = 100 * time.Millisecond

	// A stream that has timed out so often in a row may have lost its path. With TCP's shortest timeout that takes 0.6 s.
	suspectAfter = 2

	// retryPathsEvery is how often a busy link looks for a cable that it has lost. It looks less and less often for one that it has
	// never had, and for a way round the relay.
	retryPathsEvery, longestRetryPause = 5 * time.Second, 2 * time.Minute
)

// watcher is the part of a link's outward half that this file keeps.
type watcher struct {
	paths      []path
	mayImprove bool // the streams are relayed, or lack a path that was lost or tried
	dialedHere bool
	retriedAt  clock.Time
	retryPause time.Duration
	timer      *time.Timer
	watching   bool
	lookedAt   time.Time
	backlogged bool // a large frame was on its way then
	suspect    bool // a search has begun for streams that may yet recover

	roundTrip     time.Duration
	relayed       bool
	reconnections int
	sentBytes     uint64
	busy          time.Duration // the time for which the network, and not either end, has held data up
}

// roundTrip is the least that the kernel has seen.
func (c *connection) roundTrip() (least time.Duration) {
	if raw, err := c.socket.(*net.TCPConn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { least = leastRoundTrip(tcpInfo(int(fd))) })
	}
	return least
}

func leastRoundTrip(info *unix.TCPInfo) time.Duration {
	return min(time.Duration(info.Min_rtt)*time.Microsecond, time.Second) // It is 2^32 before the first sample.
}

// tcpInfo is zero if the kernel will not say. Only speed depends on it.
func tcpInfo(fd int) *unix.TCPInfo {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return new(unix.TCPInfo)
	}
	return info
}

// watchPaths follows a change of the outward streams. It needs l.mu.
func (l *link) watchPaths(s set) {
	first, earlier, byNumber := s[0], l.paths, map[uint8]int{}
	l.paths, l.suspect, l.retriedAt = nil, false, clock.Now()
	for i, c := range s {
		if _, known := byNumber[c.Path]; !known {
			byNumber[c.Path], l.paths = len(l.paths), append(l.paths, path{cable: c.cable, chosenAt: l.busy})
			c.cable.used = true
		}
		own := &l.paths[byNumber[c.Path]]
		own.streams = append(own.streams, i)
	}
	if len(earlier) == 1 && len(l.paths) == 1 {
		l.paths[0].speed = earlier[0].speed
	}
	l.retryPause = retryPathsEvery
	l.mayImprove = first.Relayed || len(l.paths) < int(first.PathsTried) || l.hasLostCable()
	l.dialedHere = first.route.IsValid()
	for i := 0; l.resumes && i < len(l.out); i++ {
		l.watchSocket(l.out[i], false)
	}
}

// lookSoon follows a write. It needs l.mu.
func (l *link) lookSoon() {
	switch {
	case l.watching || !l.resumes:
	case l.timer == nil:
		l.watching, l.timer = true, time.AfterFunc(lookEvery, l.network.guard(l.look))
	default:
		l.watching = true
		l.timer.Reset(lookEvery)
	}
}

func (l *link) look() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watching = false
	if l.out == nil {
		l.setBacklogged(false)
		return
	}
	var longest time.Duration
	var delivered, backlog uint64
	inFlight, silent := false, false
	for i := range l.paths {
		var acked, waiting uint64
		var busy time.Duration
		for _, stream := range l.paths[i].streams {
			p := l.out[stream]
			info := tcpInfo(p.fd)
			spent := time.Duration(info.Busy_time-info.Rwnd_limited) * time.Microsecond
			acked, busy = acked+info.Bytes_acked-p.acked, max(busy, spent-p.busy)
			p.acked, p.busy = info.Bytes_acked, spent
			l.paths[i].cable.noteRoundTrip(leastRoundTrip(info))
			waiting += uint64(p.backlog())
			inFlight = inFlight || info.Unacked > 0 || info.Notsent_bytes > 0
			silent = silent || info.Retransmits >= suspectAfter || info.Probes >= suspectAfter
		}
		// A few small frames only wait for a round trip and a delayed acknowledgement, which says nothing of the path's speed.
		if acked >= turnBytes || waiting >= batchBytes && acked > 0 && busy > lookEvery/2 {
			l.paths[i].speed.add(acked, busy)
			longest = max(longest, busy)
		}
		delivered, backlog = delivered+acked, backlog+waiting
	}
	l.busy += longest
	elapsed, wasBacklogged := time.Since(l.lookedAt), l.backlogged
	l.lookedAt = time.Now()
	l.setBacklogged(backlog >= batchBytes)
	l.noteLoad(delivered, elapsed, wasBacklogged && l.backlogged && delivered > 0 && longest > elapsed*4/5)
	l.judgeSilence(silent)
	if l.mayImprove && clock.Since(l.retriedAt) > l.retryPause {
		l.retryPaths()
	}
	if inFlight {
		l.lookSoon()
	}
}

func (l *link) setBacklogged(is bool) {
	switch {
	case is && !l.backlogged:
		l.network.busyLinks.Add(1)
	case !is && l.backlogged:
		l.network.busyLinks.Add(-1)
	}
	l.backlogged = is
}

// judgeSilence keeps the old streams while it looks for new ones, since they may only have lost a few packets.
func (l *link) judgeSilence(silent bool) {
	switch {
	case silent && l.searches[sends] == nil:
		l.suspect = true
		l.startSearch(sends, 0)
	case !silent && l.suspect:
		l.suspect = false
		l.endSearch(sends)
	}
}

// retryPaths has a set made, which is used only if it is better than the present one. It needs l.mu.
func (l *link) retryPaths() {
	l.retriedAt = clock.Now()
	if !l.hasLostCable() {
		l.retryPause = min(2*l.retryPause, longestRetryPause)
	}
	askPeer, epoch := !l.dialedHere, l.epoch
	l.network.spawn(func() {
		if ways := l.indirectWays(); askPeer && len(ways) > 0 {
			ways[0].Ask(l, callRequest{Role: receives, Replaces: epoch, Optional: true}.encode())
		}
		if dialed, err := l.dial(l.network.ctx, &search{role: sends, replaces: epoch, optional: true}); err == nil {
			_ = l.sendOn(dialed)
		}
	})
}

func (l *link) Stats() transport.Stats {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := transport.Stats{
		Sent: l.sentBytes, Saved: l.compression.Saved(), Busy: l.busy, RoundTrip: l.roundTrip, Reconnections: l.reconnections, Paths: len(l.paths), Relayed: l.relayed,
	}
	for _, p := range l.paths {
		s.Speed += p.speed.value
	}
	return s
}
