package tcp

import (
	"io"
	"net"
	"syscall"
	"time"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/fork"
)

// pipe is a connection that never blocks.
type pipe struct {
	fd     int
	close  func()
	vector []unix.Iovec

	// Of an outward stream.
	acked uint64        // bytes, as last seen
	busy  time.Duration // likewise

	protected *protected // nil if the connection has neither checksums nor TLS
}

// newPipe takes over a connection whose handshake is done. If it fails, the connection is closed.
func newPipe(c *connection) (*pipe, error) {
	p := new(pipe)
	if err := p.takeSocket(c); err != nil {
		c.abort()
		return nil, errors.Wrap(err, "keeping a socket")
	}
	if c.Conn != net.Conn(c.wire) {
		p.protected = &protected{conn: c.Conn, wire: c.wire}
		c.wire.pipe = p
	}
	return p, nil
}

// takeSocket moves the socket to a descriptor that Go's poller does not know, because otherwise every packet would wake a
// thread. If the process has no descriptor to spare, the pipe keeps the old one, and is only slower.
func (p *pipe) takeSocket(c *connection) error {
	raw, err := c.socket.(syscall.Conn).SyscallConn()
	if err != nil {
		return errors.WithStack(err)
	}
	if err := raw.Control(func(fd uintptr) { p.fd = int(fd) }); err != nil {
		return errors.WithStack(err)
	}
	p.close = c.abort
	if duplicate, err := unix.FcntlInt(uintptr(p.fd), unix.F_DUPFD_CLOEXEC, 0); err == nil {
		p.fd, p.close = duplicate, fork.Adopt(duplicate).Close
		c.abort()
	}
	return nil
}

// pipes takes over a set. If it fails, all of the connections are closed.
func (s set) pipes() (pipes []*pipe, err error) {
	for _, c := range s {
		p, err := newPipe(c)
		if err != nil {
			closeAll(pipes)
			s.abort()
			return nil, err
		}
		pipes = append(pipes, p)
	}
	return pipes, nil
}

// reset closes the pipe, and drops what it has yet to send.
func (p *pipe) reset() {
	_ = unix.SetsockoptLinger(p.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}) // If it fails, that only wastes some bytes.
	p.close()
}

func closeAll(pipes []*pipe) {
	for _, p := range pipes {
		p.close()
	}
}

// direction is a pair of system calls. The one for a single buffer is the faster.
type direction struct{ single, several uintptr }

var inward, outward = direction{unix.SYS_RECVFROM, unix.SYS_RECVMSG}, direction{unix.SYS_SENDTO, unix.SYS_SENDMSG}

// transfer reads or writes without blocking. It returns 0 and no error if it would have to wait.
func (p *pipe) transfer(d direction, parts ...[]byte) (int, error) {
	const flags = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL
	var n uintptr
	var errno unix.Errno
	if len(parts) == 1 || len(parts[1]) == 0 {
		n, _, errno = unix.RawSyscall6(d.single, uintptr(p.fd), uintptr(unsafe.Pointer(unsafe.SliceData(parts[0]))),
			uintptr(len(parts[0])), flags, 0, 0)
	} else {
		p.vector = p.vector[:0]
		for _, part := range parts {
			p.vector = append(p.vector, unix.Iovec{Base: unsafe.SliceData(part), Len: uint64(len(part))})
		}
		message := unix.Msghdr{Iov: &p.vector[0], Iovlen: uint64(len(p.vector))}
		n, _, errno = unix.RawSyscall(d.several, uintptr(p.fd), uintptr(unsafe.Pointer(&message)), flags)
		clear(p.vector)
	}
	switch {
	case errno == unix.EAGAIN:
		return 0, nil
	case errno != 0:
		return 0, errno
	case n == 0:
		return 0, io.EOF
	default:
		return int(n), nil
	}
}

// read fills first, and may go on into second.
func (p *pipe) read(first, second []byte) (int, error) {
	if p.protected != nil {
		return p.protected.read(first)
	}
	return p.transfer(inward, first, second)
}

// write returns how many bytes the kernel has taken. The next call must begin with the rest.
func (p *pipe) write(parts [][]byte) (int, error) {
	if p.protected != nil {
		return p.protected.write(parts)
	}
	return p.transfer(outward, parts...)
}

// wouldWait reports whether the socket has no byte to read, and has not ended. It leaves an error for the next read.
func (p *pipe) wouldWait() bool {
	state := unix.PollFd{Fd: int32(p.fd), Events: unix.POLLIN}
	var now unix.Timespec
	ready, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&state)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return errno == 0 && ready == 0
}

// backlog is the bytes that have been written, and that the peer's kernel has not acknowledged.
func (p *pipe) backlog() int {
	bytes, _ := unix.IoctlGetInt(p.fd, unix.SIOCOUTQ) // If that fails, so will the next write.
	return bytes
}

// hungUp reports whether the other end has closed the connection.
func (p *pipe) hungUp() bool {
	state := []unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLRDHUP}}
	_, _ = unix.Poll(state, 0) // if it fails, the link is only kept for longer
	return state[0].Revents != 0
}
