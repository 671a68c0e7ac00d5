package tcp

import (
	"crypto/tls"
	"io"
	"net"
	"syscall"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/fork"
)

// pipe is a connection that never blocks. Go's poller does not know it, or every packet would wake a thread.
type pipe struct {
	fd     int
	disown func()
	vector []unix.Iovec

	secured *tls.Conn // nil without TLS
	below   *ciphertext
	sealed  int // bytes whose ciphertext is still in below
}

// newPipe takes over conn's socket, which the caller still closes.
func newPipe(conn, socket net.Conn) (*pipe, error) {
	raw, err := socket.(syscall.Conn).SyscallConn()
	if err != nil {
		return nil, errors.WithStack(err)
	}
	p := new(pipe)
	if closed := raw.Control(func(fd uintptr) { p.fd, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }); closed != nil {
		err = closed
	}
	if err != nil {
		return nil, errors.Wrap(err, "keeping a socket")
	}
	p.disown = fork.Own(p.fd)
	if p.secured, _ = conn.(*tls.Conn); p.secured != nil {
		p.below = p.secured.NetConn().(*ciphertext)
		p.below.pipe = p
	}
	return p, nil
}

func closeAll(pipes []*pipe) {
	for _, p := range pipes {
		p.disown()
		_ = unix.Close(p.fd)
	}
}

// direction is a pair of system calls. The one for a single buffer is the faster.
type direction struct{ single, several uintptr }

var inward, outward = direction{unix.SYS_RECVFROM, unix.SYS_RECVMSG}, direction{unix.SYS_SENDTO, unix.SYS_SENDMSG}

// transfer returns 0 and no error if it would have to wait.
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
	if p.secured == nil {
		return p.transfer(inward, first, second)
	}
	n, err := p.secured.Read(first)
	if n > 0 || errors.Is(err, errWouldWait) {
		err = nil // a lasting one comes again
	}
	return n, err
}

// write returns how many bytes the kernel has taken. The next call must begin with the rest.
func (p *pipe) write(parts [][]byte) (int, error) {
	if p.secured == nil {
		return p.transfer(outward, parts...)
	}
	c := p.below
	if p.sealed == 0 {
		c.unsent, c.sent = c.unsent[:0], 0
		for _, part := range parts {
			if _, err := p.secured.Write(part); err != nil {
				return 0, errors.WithStack(err)
			}
			p.sealed += len(part)
		}
	}
	n, err := p.transfer(outward, c.unsent[c.sent:])
	if c.sent += n; c.sent < len(c.unsent) {
		return 0, err
	}
	n, p.sealed = p.sealed, 0
	return n, nil
}

// hungUp reports whether the other end has closed the connection.
func (p *pipe) hungUp() bool {
	state := []unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLRDHUP}}
	_, _ = unix.Poll(state, 0)
	return state[0].Revents != 0
}

// ciphertext is what TLS reads and writes: the connection during the handshake, and a pipe after it.
type ciphertext struct {
	net.Conn
	pipe   *pipe
	unsent []byte
	sent   int
}

// errWouldWait is temporary, which lets TLS read again.
var errWouldWait error = unix.EAGAIN

func (c *ciphertext) Read(b []byte) (int, error) {
	if c.pipe == nil {
		return c.Conn.Read(b)
	}
	n, err := c.pipe.transfer(inward, b)
	if n == 0 && err == nil {
		err = errWouldWait
	}
	return n, err
}

func (c *ciphertext) Write(b []byte) (int, error) {
	if c.pipe == nil {
		return c.Conn.Write(b)
	}
	c.unsent = append(c.unsent, b...)
	return len(b), nil
}
