package control

import (
	"cmp"
	"context"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pkg/errors"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"goccl/internal/clock"
	"goccl/internal/fork"
	"goccl/internal/handshake"
	"goccl/internal/netif"
)

// errNoListener means that the node has stopped. handshake.ErrRefused means that it has forgotten one secret.
var errNoListener = errors.New("nothing listens there")

// client is a gRPC connection that never reconnects, since its end tells us something.
type client struct {
	*grpc.ClientConn
	socket net.Conn
	end    *caller
}

func (c *client) close() {
	c.end.resetIfAsked()
	_ = c.socket.Close() // first, or gRPC would wait to write its GOAWAY to a stopped peer
	_ = c.Close()
}

// dialing is what a dial needs beside its routes.
type dialing struct {
	secret   handshake.Secret
	answered func() // if set, is called when something has accepted the connection
}

func (n *node) credentials(secret handshake.Secret) *secretCredentials {
	return &secretCredentials{secret: secret, result: make(chan error, 1), encrypt: n.TLS, slowest: &n.slowestHandshake}
}

// reach dials until it connects, ctx ends, again says no, or the node is certainly without the secret. Only in the
// last case is the error errNoListener or handshake.ErrRefused.
func (n *node) reach(ctx context.Context, routes []route, d dialing, again func(error) bool) (*client, error) {
	refusals := 0
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second) {
		c, err := n.dial(ctx, routes, d)
		refused := errors.Is(err, handshake.ErrRefused) || errors.Is(err, errNoListener)
		refusals++
		if !refused {
			refusals = 0
		} else if refusals < refusalsNeeded(routes, err) {
			continue
		}
		if err == nil || refused || !sleep(ctx, pause) || !again(err) {
			return c, err
		}
	}
}

// refusalsNeeded is how many in a row are believed. A reset looks like one while TCP connects. A handshake also ends like one if its
// listener is killed during it, or if it is damaged on the way, which may well happen several times running.
func refusalsNeeded(routes []route, refusal error) int {
	if errors.Is(refusal, handshake.ErrRefused) && routes[0].network == "tcp" {
		return 8
	}
	return 2
}

// dial uses the first route that answers. It reports a refusal only if no route leaves room for doubt: an address may
// well belong to another machine when seen from here.
func (n *node) dial(ctx context.Context, routes []route, d dialing) (*client, error) {
	ctx, cancel := clock.WithTimeout(ctx, handshake.Timeout)
	defer cancel()
	winner, failures := netif.Race(ctx, routes, func(ctx context.Context, r route) (*client, error) {
		creds := n.credentials(d.secret)
		creds.answered = d.answered
		return dialRoute(ctx, r, creds)
	}, (*client).close)
	if winner != nil {
		return winner, nil
	}
	var doubt, refusal error
	fallback := errors.New("no address has a route")
	for _, err := range failures {
		switch {
		case errors.Is(err, syscall.ECONNREFUSED):
			fallback = errNoListener
		case errors.Is(err, handshake.ErrRefused):
			refusal = err
		case !errors.Is(err, syscall.ENETUNREACH) && !errors.Is(err, syscall.EADDRNOTAVAIL):
			doubt = err
		}
	}
	return nil, cmp.Or(doubt, refusal, fallback)
}

func dialRoute(ctx context.Context, r route, creds *secretCredentials) (*client, error) {
	raw, err := r.dial(ctx)
	if err != nil {
		return nil, err
	}
	if err := handshake.CheckUser(raw, os.Geteuid()); err != nil {
		_ = raw.Close()
		if errors.Is(err, handshake.ErrOtherUser) {
			return dialRoute(ctx, route{network: "tcp", address: r.otherUser}, creds)
		}
		return nil, err
	}
	if creds.answered != nil {
		creds.answered()
	}
	return connect(ctx, raw, creds)
}

// connect runs the dialer's side of a new socket.
func connect(ctx context.Context, raw net.Conn, creds *secretCredentials) (*client, error) {
	start, socket := time.Now(), fork.Conn(raw)
	var taken atomic.Bool
	conn, err := grpc.NewClient("passthrough:///goccl",
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if taken.Swap(true) {
				return nil, net.ErrClosed
			}
			return socket, nil
		}),
		grpc.WithTransportCredentials(creds), grpc.WithNoProxy(), grpc.WithDisableRetry(),
		grpc.WithDisableServiceConfig(), grpc.WithIdleTimeout(0),
		grpc.WithReadBufferSize(bufferSize), grpc.WithWriteBufferSize(bufferSize),
		grpc.WithStaticStreamWindowSize(windowSize), grpc.WithStaticConnWindowSize(windowSize),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(max(maxTable, maxRequest))))
	if err != nil {
		_ = socket.Close()
		return nil, errors.Wrap(err, "making a gRPC client")
	}
	creds.end = &caller{socket: raw}
	c := &client{conn, socket, creds.end}
	conn.Connect()
	select {
	case err = <-creds.result:
		if errors.Is(err, handshake.ErrRefused) && time.Since(start) >= handshake.UnauthenticatedGrace {
			err = errors.New("the listener hung up, perhaps because we were slow")
		}
	case <-ctx.Done():
		err = errors.Wrapf(ctx.Err(), "waiting for %s", raw.RemoteAddr())
	}
	if err == nil {
		err = c.awaitAcceptance(ctx)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

// awaitAcceptance waits for the listener's first words after the handshake. The dialer speaks last in the handshake, so until
// then a busy listener may still drop the connection as a stranger's.
func (c *client) awaitAcceptance(ctx context.Context) error {
	if !c.WaitForStateChange(ctx, connectivity.Connecting) {
		return errors.Wrapf(ctx.Err(), "waiting for %s", c.socket.RemoteAddr())
	}
	if c.GetState() != connectivity.Ready {
		return errors.New("the listener hung up at the end of the handshake, perhaps because it is busy")
	}
	return nil
}

func describeRoutes(routes []route) string {
	if len(routes) == 0 {
		return "a host that offers no address (see NCCL_SOCKET_IFNAME and GOCCL_PORT_RANGE there)"
	}
	addresses := make([]string, len(routes))
	for i, r := range routes {
		addresses[i] = r.address
	}
	return strings.Join(addresses, ", ")
}
