// Package fdpass lends open files to the user's other processes on this host. The process listens on an abstract Unix socket
// only while it has something on loan.
package fdpass

import (
	"crypto/rand"
	"encoding/hex"
	"io"
	"net"
	"os"
	"sync"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/clock"
	"goccl/internal/fork"
	"goccl/internal/handshake"
)

// Ticket names a loan. It is a secret: any process of this user that has it gets the file.
type Ticket struct{ Desk, Loan [16]byte }

func (t Ticket) socket() string { return "@goccl-loans-" + hex.EncodeToString(t.Desk[:]) }

var desk struct {
	sync.Mutex
	name  [16]byte
	gate  *handshake.Gate // nil while there are no loans
	loans map[Ticket]fork.File
}

// Lend offers a file, which must stay open until Recall.
func Lend(f fork.File) (t Ticket, err error) {
	desk.Lock()
	defer desk.Unlock()
	if desk.gate == nil {
		_, _ = rand.Read(desk.name[:]) // documented never to fail
		desk.gate, err = handshake.ListenLocally(Ticket{Desk: desk.name}.socket())
		if err != nil {
			return t, err
		}
		desk.loans = map[Ticket]fork.File{}
		go desk.gate.Serve(answer)
	}
	t.Desk = desk.name
	_, _ = rand.Read(t.Loan[:])
	desk.loans[t] = f
	return t, nil
}

// Recall ends a loan. Those who have borrowed the file keep it.
func Recall(t Ticket) {
	desk.Lock()
	defer desk.Unlock()
	delete(desk.loans, t)
	if len(desk.loans) == 0 && desk.gate != nil {
		_ = desk.gate.Close()
		desk.gate = nil
	}
}

// answer hangs up on a ticket that is not good.
func answer(v *handshake.Visitor) {
	defer clock.LimitIO(v, handshake.Timeout)()
	var t Ticket
	if _, err := io.ReadFull(v, t.Loan[:]); err != nil {
		return
	}
	desk.Lock()
	defer desk.Unlock()
	t.Desk = desk.name
	if f, ok := desk.loans[t]; ok {
		_, _, _ = v.Socket.(*net.UnixConn).WriteMsgUnix([]byte{1}, unix.UnixRights(f.FD), nil) // if it fails, so does Borrow
	}
}

// Borrow fetches a file. It gives a stopped lender handshake.Timeout.
func Borrow(t Ticket) (fork.File, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: t.socket()})
	if err != nil {
		return fork.File{}, errors.Wrap(err, "its process offers it no longer")
	}
	defer conn.Close()
	defer fork.OwnSocket(conn)()
	defer clock.LimitIO(conn, handshake.Timeout)()
	if err = handshake.CheckUser(conn, os.Geteuid()); err == nil {
		_, err = conn.Write(t.Loan[:])
	}
	control, length := make([]byte, unix.CmsgSpace(4)), 0
	if err == nil {
		_, length, _, _, err = conn.ReadMsgUnix(make([]byte, 1), control)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return fork.File{}, errors.Wrap(err, "asking its process for it")
	}
	if parts, _ := unix.ParseSocketControlMessage(control[:length]); len(parts) == 1 {
		if fds, _ := unix.ParseUnixRights(&parts[0]); len(fds) == 1 {
			return fork.Adopt(fds[0]), nil
		}
	}
	return fork.File{}, errors.New("its process offers it no longer, or the limit on open files (ulimit -n) is reached")
}
