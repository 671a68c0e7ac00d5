// Package server is goccl's control server alone: a place where the ranks of many jobs meet. It carries no tensor data,
// and a job that has met no longer needs it.
//
// One port speaks three protocols. Ranks prove GOCCL_TOKEN before anything else; with no token, they must be the server's
// own user. gRPC's health and reflection services, and Prometheus metrics at /metrics, are open to all, and tell only counts.
package server

import (
	"bytes"
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/pkg/errors"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/internal/clock"
	"goccl/internal/handshake"
)

// Run serves at a TCP address until ctx ends. It calls ready once it listens.
func Run(ctx context.Context, address string, ready func(net.Addr)) error {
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
	gate := handshake.NewGate(socket)
	ranks, probes, web := newQueue(socket.Addr()), newQueue(socket.Addr()), newQueue(socket.Addr())

	meetings := control.Serve(ranks, settings)
	defer meetings.Stop()
	public := grpc.NewServer(grpc.MaxRecvMsgSize(16<<10), grpc.MaxConcurrentStreams(16),
		grpc.ConnectionTimeout(handshake.Timeout), grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: handshake.Timeout}))
	grpc_health_v1.RegisterHealthServer(public, health.NewServer())
	reflection.Register(public)
	defer public.Stop()
	pages := &http.Server{Handler: metrics(meetings), ReadTimeout: handshake.Timeout, WriteTimeout: handshake.Timeout,
		MaxHeaderBytes: 16 << 10, ErrorLog: log.New(io.Discard, "", 0)}
	defer pages.Close()
	go func() { _ = public.Serve(probes) }() // these end only when they are stopped
	go func() { _ = pages.Serve(web) }()

	defer context.AfterFunc(ctx, func() { _ = gate.Close() })()
	ready(socket.Addr())
	for ctx.Err() == nil {
		if conn, err := gate.Accept(); err == nil {
			go sort(conn.(*handshake.Visitor), ranks, probes, web)
		} else if ctx.Err() == nil { // out of descriptors, for now
			time.Sleep(10 * time.Millisecond)
		}
	}
	return nil
}

// sort hands a connection on by its first bytes. One that proves nothing stays among the gate's strangers.
func sort(v *handshake.Visitor, ranks, probes, web *queue) {
	first := make([]byte, 3)
	lift := clock.LimitIO(v, handshake.Timeout)
	_, err := io.ReadFull(v, first)
	lift()
	v.Rewind(first)
	switch {
	case err != nil:
		_ = stranger{v}.Close()
	case bytes.HasPrefix([]byte(handshake.Magic), first):
		ranks.put(v)
	case string(first) == "PRI": // HTTP/2's preface
		probes.put(stranger{v})
	default:
		web.put(stranger{v})
	}
}

type stranger struct{ *handshake.Visitor }

func (s stranger) Close() error {
	handshake.Dismiss(s.Visitor)
	return s.Visitor.Close()
}

// queue is a listener whose connections were accepted elsewhere.
type queue struct {
	address net.Addr
	conns   chan net.Conn
	closed  chan struct{}
	closing sync.Once
}

func newQueue(address net.Addr) *queue {
	return &queue{address: address, conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (q *queue) put(conn net.Conn) {
	select {
	case q.conns <- conn:
	case <-q.closed:
		_ = conn.Close()
	}
}

func (q *queue) Accept() (net.Conn, error) {
	select {
	case conn := <-q.conns:
		return conn, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

func (q *queue) Addr() net.Addr { return q.address }

func (q *queue) Close() error {
	q.closing.Do(func() { close(q.closed) })
	return nil
}
