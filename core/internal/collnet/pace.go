package collnet

// All members send a tile to one server at the same moment, and it answers them all at once. Such bursts overflow a switch's queues, and one
// lost packet holds up every member. So each connection is held to little more than its share of the link, in both directions.

import (
	"math"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// paceOf is the most bytes a second on one member's connection to a server. The margin covers the measurement's error.
func (s shares) paceOf(server int, hostSpeed float64) uint64 {
	const margin = 1.3
	turns := 0
	for _, each := range s {
		if each == server {
			turns++
		}
	}
	return uint64(margin * hostSpeed * float64(turns) / float64(len(s)))
}

// setPace ignores failure, since only the speed depends on it.
func setPace(socket net.Conn, bytesPerSecond uint64) {
	tcp, ok := socket.(syscall.Conn)
	if !ok || bytesPerSecond == 0 || bytesPerSecond > math.MaxInt32 {
		return
	}
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MAX_PACING_RATE, int(bytesPerSecond))
		})
	}
}
