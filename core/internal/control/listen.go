package control

import (
	"context"
	"io"
	"math"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/grpclog"
	grpcpeer "google.golang.org/grpc/peer"

	"goccl/internal/fork"
	"goccl/internal/handshake"
)

const (
	handshakeTimeout = 10 * time.Second
	// A listener holds at most maxStrangers connections that have proved nothing. To make room it drops the oldest,
	// but not before strangerGrace, so that a rush of real ranks only queues.
	maxStrangers  = 64
	strangerGrace = 250 * time.Millisecond

	bufferSize = 4 << 10       // gRPC's 32 KiB each way would be most of a connection's memory
	windowSize = 1 << 20       // a fixed window also turns off gRPC's bandwidth probes
	maxMessage = math.MaxInt32 // a table of members grows with the communicator
)

var errOtherUser = errors.New("the other end of the socket belongs to another user")

// gRPC's default logger writes to stderr, which is the host program's, and kills it if that is a closed pipe.
func init() { grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard)) }

func newServer(keys *handshake.Keyring) *grpc.Server {
	return grpc.NewServer(
		grpc.Creds(&secretCredentials{keys: keys}), grpc.ConnectionTimeout(handshakeTimeout),
		grpc.ReadBufferSize(bufferSize), grpc.WriteBufferSize(bufferSize), grpc.MaxRecvMsgSize(maxMessage),
		grpc.StaticStreamWindowSize(windowSize), grpc.StaticConnWindowSize(windowSize), grpc.WaitForHandlers(true))
}

// gate is a listener that bounds the connections which are still in their handshake.
type gate struct {
	net.Listener
	disown func()
	room   chan struct{} // has a token after a stranger has gone

	mu        sync.Mutex
	strangers []*caller // oldest first
	closed    bool
}

func listen(network, address string) (*gate, error) {
	l, err := new(net.ListenConfig).Listen(context.Background(), network, address)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	return &gate{Listener: l, disown: fork.OwnSocket(l), room: make(chan struct{}, 1)}, nil
}

func (g *gate) Accept() (net.Conn, error) {
	for {
		raw, err := g.Listener.Accept()
		if err != nil {
			return nil, err // unwrapped: gRPC asks it whether to try again
		}
		c := &caller{Conn: fork.Conn(raw), gate: g, arrived: time.Now()}
		if checkUser(raw, os.Geteuid()) == nil && g.admit(c) {
			return c, nil
		}
		_ = c.Close()
	}
}

func (g *gate) admit(c *caller) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	for len(g.strangers) >= maxStrangers {
		wait := strangerGrace - time.Since(g.strangers[0].arrived)
		if wait <= 0 {
			_ = g.strangers[0].Close()
			g.strangers = slices.Delete(g.strangers, 0, 1)
			break
		}
		g.mu.Unlock()
		select {
		case <-g.room:
		case <-time.After(wait):
		}
		g.mu.Lock()
	}
	if !g.closed {
		g.strangers = append(g.strangers, c)
	}
	return !g.closed
}

// dismiss says that c's handshake is over, for better or worse.
func (g *gate) dismiss(c *caller) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.strangers = slices.DeleteFunc(g.strangers, func(other *caller) bool { return other == c })
	nudge(g.room)
}

// Close also drops the strangers, for whom gRPC's Stop would wait.
func (g *gate) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, c := range g.strangers {
		_ = c.Close()
	}
	g.strangers, g.closed = nil, true
	nudge(g.room)
	g.disown()
	return g.Listener.Close()
}

// checkUser refuses a Unix socket whose other end is not uid's. Abstract sockets have no permissions of their own.
func checkUser(conn net.Conn, uid int) error {
	socket, ok := conn.(*net.UnixConn)
	if !ok {
		return nil
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return errors.WithStack(err)
	}
	var other *unix.Ucred
	if closed := raw.Control(func(fd uintptr) {
		other, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	}); closed != nil {
		return errors.WithStack(closed)
	}
	if err == nil && int(other.Uid) != uid {
		return errOtherUser
	}
	return errors.Wrap(err, "asking who is at the other end")
}

// caller is an accepted connection, and its credentials.AuthInfo.
type caller struct {
	net.Conn
	gate    *gate
	arrived time.Time
	proved  handshake.Name
	// steps counts the times that a link has begun or ended a wait for a message, so it is odd during one.
	// It is 0 if there is no link.
	steps atomic.Uint64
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
// messages which it has read but not yet delivered, and the last of them may be a farewell.
func (c *caller) Read(b []byte) (int, error) {
	const pause, patience = 3 * time.Millisecond, 100
	n, err := c.Conn.Read(b)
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

// secretCredentials runs the handshake for gRPC. A server sets keys; a client sets secret and result.
type secretCredentials struct {
	keys   *handshake.Keyring
	secret handshake.Secret
	result chan error // gRPC would reduce the error to text
}

func (s *secretCredentials) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	c, ok := conn.(*caller)
	if !ok {
		return nil, nil, errors.New("the connection did not come through a gate")
	}
	defer c.gate.dismiss(c)
	var err error
	c.proved, err = s.keys.Accept(c)
	return c, c, err
}

func (s *secretCredentials) ClientHandshake(
	_ context.Context, _ string, conn net.Conn,
) (net.Conn, credentials.AuthInfo, error) {
	err := handshake.Dial(conn, s.secret) // dialRoute closes conn when time is up
	s.result <- err
	return conn, &caller{}, err
}

func (*secretCredentials) Info() credentials.ProtocolInfo {
	return credentials.ProtocolInfo{SecurityProtocol: "goccl"}
}

func (s *secretCredentials) Clone() credentials.TransportCredentials { return s } // it never changes

func (*secretCredentials) OverrideServerName(string) error { return nil }
