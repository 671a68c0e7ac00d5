package control

import (
	"context"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// standBy watches a connection on which this end waits. If its cable seems lost, standBy dials again. Once that has worked, it closes the
// old connection, so that the wait ends. It never closes one that it cannot replace, since the network may come back.
//
// stop returns the new connection, or nil.
func (n *node) standBy(ctx context.Context, old *client, routes []route, d dialing) (stop func() *client) {
	socket, isTCP := old.end.socket.(*net.TCPConn)
	if !isTCP {
		return func() *client { return nil }
	}
	// Probes show the loss while neither end has anything to send. If this fails, the socket is closed already.
	_ = socket.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: 2 * time.Second, Interval: time.Second, Count: 120})
	ctx, cancel := context.WithCancel(ctx)
	replaced := make(chan *client, 1)
	n.spawn(func() {
		defer close(replaced)
		for sleep(ctx, 500*time.Millisecond) {
			if !isUnanswered(socket) {
				continue
			}
			if c, err := n.dial(ctx, routes, d); err == nil {
				replaced <- c
				_ = old.socket.Close()
				return
			}
		}
	})
	return func() *client {
		cancel()
		return <-replaced
	}
}

// isUnanswered reports whether the other host has acknowledged nothing, not even the probes, for a while.
func isUnanswered(socket *net.TCPConn) (unanswered bool) {
	const milliseconds = 4000
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // It fails only if the socket is closed, which ends the wait too.
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			unanswered = err == nil && info.Last_ack_recv >= milliseconds
		})
	}
	return unanswered
}
