package control

// This file carries the requests of elastic jobs to a server. Package elastic answers them.

import (
	"context"
	"syscall"

	"github.com/pkg/errors"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"goccl/core/internal/config"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/handshake"
)

// LeaseHandler answers a caller that has proved the server's token.
type LeaseHandler func(context.Context, *wire.LeaseRequest) *wire.LeaseAnswer

// HandleLeases sets the server's handler.
func (s *Server) HandleLeases(h LeaseHandler) { s.node.locked(func() { s.node.serving.leases = h }) }

// Lease serves a worker of an elastic job.
func (s service) Lease(ctx context.Context, request *wire.LeaseRequest) (answer *wire.LeaseAnswer, err error) {
	defer s.node.recoverPanic(&err)
	if err := s.checkToken(ctx); err != nil {
		return nil, err
	}
	var handle LeaseHandler
	s.node.locked(func() { handle = s.node.serving.leases })
	if handle == nil {
		return nil, status.Error(codes.Unavailable, "the server is starting")
	}
	return handle(ctx, request), nil
}

// ErrServerDown means that the server's host has answered, and that nothing listens at its port.
var ErrServerDown error = syscall.ECONNREFUSED

// LeaseClient keeps a connection to a server, and makes it again when it breaks. One goroutine at a time may use it.
type LeaseClient struct {
	served   Served
	settings config.Settings
	client   *client
	refusals int // in a row
}

// NewLeaseClient dials nothing yet.
func NewLeaseClient(address string, settings config.Settings) *LeaseClient {
	return &LeaseClient{served: servedAt(address, settings), settings: settings}
}

// Ask returns a *fault.Error if asking again is of no use.
func (l *LeaseClient) Ask(ctx context.Context, request *wire.LeaseRequest) (answer *wire.LeaseAnswer, err error) {
	reused := l.client != nil
	if !reused {
		if err := l.dial(ctx); err != nil {
			return nil, err
		}
	}
	if answer, err = wire.NewControlClient(l.client).Lease(ctx, request); err == nil {
		return answer, nil
	}
	l.Close()
	if reused && ctx.Err() == nil { // Only a new dial tells whether the server is down.
		return l.Ask(ctx, request)
	}
	if status.Code(err) == codes.Unimplemented {
		return nil, fault.New(fault.InvalidUsage, "the server at %s is too old for elastic jobs", l.served.address)
	}
	return nil, errors.WithStack(err)
}

func (l *LeaseClient) dial(ctx context.Context) (err error) {
	if _, err := resolveServer(l.served.address, l.settings); err != nil {
		return err
	}
	l.client, err = l.served.dial(ctx)
	l.refusals++
	if !errors.Is(err, handshake.ErrRefused) {
		l.refusals = 0
	}
	if l.refusals > mostRefusals {
		return refusedBy(l.served.address)
	}
	return err
}

// Close ends the present connection, if there is one.
func (l *LeaseClient) Close() {
	if l.client != nil {
		l.client.close()
		l.client = nil
	}
}
