package relay

import (
	"context"
	"io"
	"net"

	"github.com/pkg/errors"

	"goccl/internal/fork"
	"goccl/internal/handshake"
)

// Magic begins a connection to the relay, which shares its port with other services.
const Magic = "RLY"

// PairID is what the two ends of one relayed connection have in common.
type PairID [32]byte

// Side tells the two ends of a relayed connection apart, so that a process which tries twice is not joined to itself.
type Side byte

// The sides. Once they have met, they act as the ends of an ordinary connection would.
const (
	Dialer Side = iota
	Listener
)

type request struct {
	id   PairID
	side Side
}

// Server says how to reach a relay. The zero value is none.
type Server struct {
	Address string
	Key     handshake.Secret
}

// Connect returns a connection to whoever brings the same pair id for the other side. It waits for as long as ctx and the server let it.
func (s Server) Connect(ctx context.Context, id PairID, side Side) (*net.TCPConn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.Address)
	if err != nil {
		return nil, errors.Wrap(err, "reaching the relay")
	}
	defer fork.OwnSocket(conn)()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err = s.await(conn, request{id, side})
	if stillOpen := stop(); !stillOpen {
		err = ctx.Err()
	}
	if err != nil {
		_ = conn.Close()
		return nil, errors.Errorf("waiting at the relay %s: %v", s.Address, err) // Its causes say nothing about the peer.
	}
	return conn.(*net.TCPConn), nil
}

func (s Server) await(conn net.Conn, r request) error {
	if _, err := io.WriteString(conn, Magic); err != nil {
		return err
	}
	if err := handshake.Dial(conn, s.Key); err != nil {
		return err
	}
	if _, err := conn.Write(append(r.id[:], byte(r.side))); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, make([]byte, 1))
	return err
}
