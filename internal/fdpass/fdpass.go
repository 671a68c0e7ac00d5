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

// Handle names an exported file. It is a secret: any process of this user that has it can import the file.
type Handle struct{ Server, Key [16]byte }

func (h Handle) socket() string { return "@goccl-files-" + hex.EncodeToString(h.Server[:]) }

// server holds this process's exported files.
var server struct {
	sync.Mutex
	name     [16]byte
	listener *handshake.Listener // nil while no file is exported
	files    map[Handle]fork.File
}

// Export offers a file, which must stay open until Revoke.
func Export(f fork.File) (h Handle, err error) {
	server.Lock()
	defer server.Unlock()
	if server.listener == nil {
		_, _ = rand.Read(server.name[:]) // documented never to fail
		server.listener, err = handshake.ListenLocally(Handle{Server: server.name}.socket())
		if err != nil {
			return h, err
		}
		server.files = map[Handle]fork.File{}
		go server.listener.Serve(answer)
	}
	h.Server = server.name
	_, _ = rand.Read(h.Key[:])
	server.files[h] = f
	return h, nil
}

// Revoke ends the offer of a file. Those who have imported it keep it.
func Revoke(h Handle) {
	server.Lock()
	defer server.Unlock()
	delete(server.files, h)
	if len(server.files) == 0 && server.listener != nil {
		_ = server.listener.Close()
		server.listener = nil
	}
}

// answer sends the file whose key the peer gives. For an unknown key it sends nothing.
func answer(conn *handshake.Conn) {
	defer clock.LimitIO(conn, handshake.Timeout)()
	var h Handle
	if _, err := io.ReadFull(conn, h.Key[:]); err != nil {
		return
	}
	server.Lock()
	defer server.Unlock()
	h.Server = server.name
	if f, ok := server.files[h]; ok {
		_, _, _ = conn.Socket.(*net.UnixConn).WriteMsgUnix([]byte{1}, unix.UnixRights(f.FD), nil) // if it fails, so does Import
	}
}

// Import fetches a file. It waits up to handshake.Timeout for an exporter that is stopped.
func Import(h Handle) (fork.File, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: h.socket()})
	if err != nil {
		return fork.File{}, errors.Wrap(err, "its process offers it no longer")
	}
	defer conn.Close()
	defer fork.OwnSocket(conn)()
	defer clock.LimitIO(conn, handshake.Timeout)()
	if err = handshake.CheckUser(conn, os.Geteuid()); err == nil {
		_, err = conn.Write(h.Key[:])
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
