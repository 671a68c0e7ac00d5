package tcp

// This file decides how many connections a path gets.

import (
	"net"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"goccl/transport"
)

// streamBytes is about what Linux lets one connection have in flight.
const streamBytes = 3 << 20

// ExpectInFlight says how many bytes fill one of the network's links. It applies to streams that are made later.
func (n *Network) ExpectInFlight(to transport.Remote, bytes int) {
	to.(*link).inFlight.Store(int64(bytes))
}

// streamsFor is more than one where a single flow is known to fall short: above 10 Gbit/s, and in clouds, whose interfaces report no
// speed. A long link gets one for each 10 ms of its round trip. That allows 2.5 Gbit/s at any distance, and helps against random loss.
//
// BBR needs no such help, and its flows overfill a queue that they share. So it gets only those that the link's measured window needs,
// with as much again to spare.
func (l *link) streamsFor(roundTrip time.Duration, bbr bool) int {
	n, streams := l.network, 4
	switch inFlight := int(l.inFlight.Load()); {
	case n.Streams > 0:
		return min(n.Streams, MaxStreams)
	case l.isLocal():
		return 1
	case bbr && inFlight > 0:
		return min(1+2*inFlight/streamBytes, MaxStreams)
	case n.speed > 0 && n.speed <= 10e9/8:
		streams = 1
	}
	return min(max(streams, int((roundTrip+farSlack)/(10*time.Millisecond))), MaxStreams)
}

func (c *connection) usesBBR() bool {
	var name string
	if raw, err := c.socket.(*net.TCPConn).SyscallConn(); err == nil { // Only speed depends on the answer.
		_ = raw.Control(func(fd uintptr) { name, _ = unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION) })
	}
	return strings.HasPrefix(name, "bbr")
}
