package tcp

// Every connection begins alike. After the handshake the dialer sends a hello, and the listener answers whether it is ready. The dialer
// may have been answered at several addresses, so it then sends an assignment on the connections that it will use. What follows depends
// on the roles, and no longer on who dialed.

import (
	"context"
	"encoding/binary"
	"io"
	"net"

	"github.com/pkg/errors"

	"goccl/internal/netif"
)

const version = 3

// role is what one end does with a set of connections.
type role uint8

const (
	sends role = iota
	receives
	measures
	isMeasured
	roles
)

func (r role) opposite() role { return r ^ 1 }

type hello struct {
	Version  uint8
	From, To endpointID
}

const notYet, agreed uint8 = 0, 1

// assignment is the same for all connections of a set, but for its Index.
type assignment struct {
	Set            uint64 // random
	Role           role   // the dialer's
	Replaces       uint64 // the epoch whose streams the receiver has seen break, or that an optional set is to improve on
	Optional       bool   // as in a search
	Index, Streams uint8
	Path           uint8 // equal for the connections over one cable
	PathsTried     uint8
	Relayed        bool
}

var (
	errHungUp      = errors.New("another process listens there")
	errNotExpected = errors.New("the listener does not expect this rank")
)

// connection is a stream that is not yet a pipe.
type connection struct {
	net.Conn // wire, under the layers that the handshake agreed on
	wire     *wire
	socket   net.Conn    // as package net made it
	route    netif.Route // if this end dialed
	cable    *cable      // if this end dialed, or is to send
	assignment
}

// set is the connections that serve one role together.
type set []*connection

// abort closes the socket. It sends no TLS alert, so it cannot block.
func (c *connection) abort() { _ = c.wire.Close() }

func (s set) abort() {
	for _, c := range s {
		c.abort()
	}
}

// during runs a step that blocks on the connections, and closes them if the step fails or ctx ends first.
func (s set) during(ctx context.Context, step func() error) error {
	stop := context.AfterFunc(ctx, s.abort)
	err := step()
	if stillOpen := stop(); !stillOpen && err == nil {
		err = errors.WithStack(ctx.Err())
	}
	if err != nil {
		s.abort()
	}
	return err
}

func (c *connection) send(message any) error {
	return errors.WithStack(binary.Write(c, binary.LittleEndian, message))
}

func (c *connection) receive(message any) error {
	err := binary.Read(c, binary.LittleEndian, message)
	if errors.Is(err, io.EOF) {
		return errHungUp
	}
	return errors.WithStack(err)
}

// ask sends a message, and waits for its answer.
func (c *connection) ask(message, answer any) error {
	if err := c.send(message); err != nil {
		return err
	}
	return c.receive(answer)
}

// use takes over a complete set.
func (l *link) use(s set, own role) error {
	switch own {
	case sends:
		return l.sendOn(s)
	case receives:
		return l.receiveOn(s)
	case measures:
		return l.measureOn(s)
	default:
		return l.network.beMeasuredOn(s)
	}
}
