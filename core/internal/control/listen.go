package control

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/grpclog"
	grpcpeer "google.golang.org/grpc/peer"

	"goccl/internal/handshake"
)

const (
	bufferSize = 4 << 10   // gRPC's 32 KiB each way would be most of a connection's memory
	windowSize = 1 << 20   // a fixed window also turns off gRPC's bandwidth probes
	maxRequest = 256 << 20 // a rank's whole log of events can travel as one message
	maxTable   = MaxRanks * (MaxPeerInfo + maxMember)
	maxMember  = 2 << 10 // bytes of a claim, apart from its peer info
)

// gRPC's default logger writes to stderr, which is the host program's, and kills it if that is a closed pipe.
func init() { grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard)) }

func newServer(creds *secretCredentials) *grpc.Server {
	return grpc.NewServer(
		grpc.Creds(creds), grpc.ConnectionTimeout(handshake.Timeout),
		grpc.ReadBufferSize(bufferSize), grpc.WriteBufferSize(bufferSize), grpc.MaxRecvMsgSize(maxRequest),
		grpc.StaticStreamWindowSize(windowSize), grpc.StaticConnWindowSize(windowSize), grpc.WaitForHandlers(true))
}

// caller is one end of a connection that has passed the handshake, and its credentials.AuthInfo.
type caller struct {
	net.Conn
	proved handshake.Name
	// steps counts the times that a link has begun or ended a wait for a message, so it is odd during one.
	// It is 0 if there is no link.
	steps atomic.Uint64

	// For an exit watch.
	socket       net.Conn // as the kernel gave it
	owner        net.Conn // closes the socket, beneath any encryption
	resets       atomic.Bool
	firstError   sync.Once
	endedInOrder atomic.Bool
}

func callerOf(ctx context.Context) *caller {
	if p, ok := grpcpeer.FromContext(ctx); ok {
		if c, ok := p.AuthInfo.(*caller); ok {
			return c
		}
	}
	return &caller{} // it has proved nothing
}

func (*caller) AuthType() string { return "goccl" }

// Read holds back the end of the connection until its link has gone quiet. A gRPC server that sees the end drops the
// messages which it has read but not yet delivered, and the last of them may be a final status.
func (c *caller) Read(b []byte) (int, error) {
	const pause, patience = 3 * time.Millisecond, 100
	n, err := c.Conn.Read(b)
	if err != nil {
		c.noteReadError(err)
	}
	for i := 0; err != nil && !errors.Is(err, net.ErrClosed) && i < patience; i++ {
		before := c.steps.Load()
		if before == 0 {
			break
		}
		time.Sleep(pause)
		if before%2 == 1 && c.steps.Load() == before {
			break
		}
	}
	return n, err // unwrapped, as io.Reader requires of io.EOF
}

// secretCredentials runs the handshake for gRPC. A server sets keys; a client sets secret and result, and dialRoute sets end.
type secretCredentials struct {
	keys    *handshake.Keyring
	secret  handshake.Secret
	result  chan error // gRPC would reduce the error to text
	end     *caller    // a client's: it has its socket at first, and its Conn once there is a result
	encrypt handshake.Encryption
	// sameUser refuses a connection unless its other end belongs to this user of this host.
	sameUser bool

	answered func()        // see dialing; it may be nil
	slowest  *atomic.Int64 // if set, the longest that a handshake has taken
}

// timeHandshake is deferred. Only one that has succeeded counts, since a stranger could take as long as it likes.
func (s *secretCredentials) timeHandshake(start time.Time, err *error) {
	if took := int64(time.Since(start)); *err == nil && s.slowest != nil && took > s.slowest.Load() {
		s.slowest.Store(took)
	}
}

func (s *secretCredentials) ServerHandshake(conn net.Conn) (_ net.Conn, _ credentials.AuthInfo, err error) {
	defer handshake.Done(conn)
	defer s.timeHandshake(time.Now(), &err)
	secured, name, err := s.keys.AcceptRemote(conn, s.encrypt)
	if err == nil && s.sameUser {
		err = CheckSameUser(conn)
	}
	if errors.Is(err, handshake.ErrOtherUser) {
		// Let the dialer hang up first. It can find out whose server this is only while our socket is open.
		_, _ = io.CopyN(io.Discard, conn, 1)
	}
	c := &caller{Conn: secured, proved: name, owner: conn}
	if accepted, ok := conn.(*handshake.Conn); ok {
		c.socket = accepted.Socket
	}
	return c, c, err
}

func (s *secretCredentials) ClientHandshake(
	_ context.Context, _ string, conn net.Conn,
) (_ net.Conn, _ credentials.AuthInfo, err error) {
	defer s.timeHandshake(time.Now(), &err)
	secured, err := handshake.DialRemote(conn, s.secret, s.encrypt) // dialRoute closes conn when time is up
	if err == nil && s.sameUser {
		err = CheckSameUser(conn)
	}
	s.end.Conn, s.end.owner = secured, conn
	s.result <- err
	return s.end, s.end, err
}

func (*secretCredentials) Info() credentials.ProtocolInfo {
	return credentials.ProtocolInfo{SecurityProtocol: "goccl"}
}

func (s *secretCredentials) Clone() credentials.TransportCredentials { return s } // it never changes

func (*secretCredentials) OverrideServerName(string) error { return nil }
