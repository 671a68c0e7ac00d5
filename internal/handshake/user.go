package handshake

import (
	"context"
	"net"
	"os"
	"syscall"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

// ErrOtherUser is CheckUser's refusal.
var ErrOtherUser = errors.New("the other end of the socket belongs to another user")

// ownUser is a Unix listener that hangs up on other users.
type ownUser struct{ net.Listener }

func (l ownUser) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil || CheckUser(conn, os.Geteuid()) == nil {
			return conn, err // unwrapped: gRPC asks it whether to try again
		}
		_ = conn.Close()
	}
}

func (l ownUser) SyscallConn() (syscall.RawConn, error) {
	return l.Listener.(syscall.Conn).SyscallConn()
}

// ListenLocally listens on a Unix socket, for this user alone.
func ListenLocally(address string) (*Listener, error) {
	l, err := new(net.ListenConfig).Listen(context.Background(), "unix", address)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	return NewListener(ownUser{l}), nil
}

// CheckUser refuses a Unix socket whose other end is not uid's. Abstract sockets have no permissions of their own.
func CheckUser(conn net.Conn, uid int) error {
	socket, ok := conn.(*net.UnixConn)
	if !ok {
		return nil
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return errors.WithStack(err)
	}
	var other *unix.Ucred
	closed := raw.Control(func(fd uintptr) {
		other, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if closed != nil {
		return errors.WithStack(closed)
	}
	if err == nil && int(other.Uid) != uid {
		return ErrOtherUser
	}
	return errors.Wrap(err, "asking who is at the other end")
}
