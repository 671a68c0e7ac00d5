package server

import (
	"bytes"
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/pkg/errors"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"goccl/core/internal/collnet"
	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/elastic"
	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/internal/relay"
)

// Option changes what a server does.
type Option int

// Reduce makes it a reducing server too, for the jobs that name it in GOCCL_REDUCERS.
const Reduce Option = 1

// Run serves at a TCP address until ctx ends. It calls ready once it listens.
func Run(ctx context.Context, address string, ready func(net.Addr), options ...Option) error {
	settings, err := config.Load()
	if err != nil {
		return err
	}
	at, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return errors.WithStack(err)
	}
	if err := control.CheckExposure(at, settings); err != nil {
		return err
	}
	socket, err := net.ListenTCP("tcp", at)
	if err != nil {
		return errors.WithStack(err)
	}
	listener := handshake.NewListener(socket)
	ranks, probes, web := newConnQueue(socket.Addr()), newConnQueue(socket.Addr()), newConnQueue(socket.Addr())

	rendezvous := control.Serve(ranks, settings)
	defer rendezvous.Stop()
	rendezvous.HandleLeases(elastic.NewLeases().Answer)
	pairs := relay.NewSwitch(rendezvous.Key())
	relayed := func(conn *handshake.Conn) { pairs.Serve(ctx, conn) }
	if settings.Token == "" { // Any user of this host could prove its key.
		relayed = func(conn *handshake.Conn) { _ = publicConn{conn}.Close() }
	}
	reducer := collnet.NewServer(&settings, slices.Contains(options, Reduce))
	byMagic := map[string]func(*handshake.Conn){
		relay.Magic: relayed, collnet.Magic: func(conn *handshake.Conn) { reducer.Serve(ctx, conn) },
	}
	public := grpc.NewServer(grpc.MaxRecvMsgSize(16<<10), grpc.MaxConcurrentStreams(16),
		grpc.ConnectionTimeout(handshake.Timeout), grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: handshake.Timeout}))
	grpc_health_v1.RegisterHealthServer(public, health.NewServer())
	reflection.Register(public)
	defer public.Stop()
	pages := &http.Server{Handler: metrics(rendezvous, pairs, reducer), ReadTimeout: handshake.Timeout, WriteTimeout: handshake.Timeout,
		MaxHeaderBytes: 16 << 10, ErrorLog: log.New(io.Discard, "", 0)}
	defer pages.Close()
	go func() { _ = public.Serve(probes) }() // these end only when they are stopped
	go func() { _ = pages.Serve(web) }()

	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	ready(socket.Addr())
	for ctx.Err() == nil {
		if conn, err := listener.Accept(); err == nil {
			go routeConn(conn.(*handshake.Conn), ranks, probes, web, byMagic)
		} else if ctx.Err() == nil { // out of descriptors, for now
			time.Sleep(10 * time.Millisecond)
		}
	}
	return nil
}

// routeConn passes a connection to the right server, by its first bytes.
func routeConn(accepted *handshake.Conn, ranks, probes, web *connQueue, byMagic map[string]func(*handshake.Conn)) {
	first := make([]byte, 3)
	lift := clock.LimitIO(accepted, handshake.Timeout)
	_, err := io.ReadFull(accepted, first)
	lift()
	accepted.Rewind(first)
	switch {
	case err != nil:
		_ = publicConn{accepted}.Close()
	case bytes.HasPrefix([]byte(handshake.Magic), first):
		ranks.put(accepted)
	case byMagic[string(first)] != nil:
		byMagic[string(first)](accepted)
	case string(first) == "PRI": // HTTP/2's preface
		probes.put(publicConn{accepted})
	default:
		web.put(publicConn{accepted})
	}
}

// publicConn is a connection that will prove no secret. It counts against the listener's limit on unauthenticated connections
// until it is closed.
type publicConn struct{ *handshake.Conn }

func (s publicConn) Close() error {
	handshake.Done(s.Conn)
	return s.Conn.Close()
}

// connQueue is a listener whose connections were accepted elsewhere.
type connQueue struct {
	address net.Addr
	conns   chan net.Conn
	closed  chan struct{}
	closing sync.Once
}

func newConnQueue(address net.Addr) *connQueue {
	return &connQueue{address: address, conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (q *connQueue) put(conn net.Conn) {
	select {
	case q.conns <- conn:
	case <-q.closed:
		_ = conn.Close()
	}
}

func (q *connQueue) Accept() (net.Conn, error) {
	select {
	case conn := <-q.conns:
		return conn, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

func (q *connQueue) Addr() net.Addr { return q.address }

func (q *connQueue) Close() error {
	q.closing.Do(func() { close(q.closed) })
	return nil
}
