package tunnel

import (
	"context"
	"net"
	"sync"

	"goccl/core/internal/backoff"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/fork"
	"goccl/internal/random"
)

const chunkBytes, queuedChunks = 256 << 10, 4

// Ask puts a question to a rank. It returns nil if that rank will not answer.
type Ask func(ctx context.Context, rank int, q *wire.Question) *wire.Answer

// Tunnel is one rank's. Its methods are safe for concurrent use.
type Tunnel struct {
	ask   Ask
	admit func(net.Conn) error

	mu          sync.Mutex
	ctx         context.Context // nil until it is first used
	cancel      context.CancelFunc
	closed      bool
	target      string // that other ranks' connections lead to; empty refuses them
	connections map[key]*connection
}

// key names a connection at one end.
type key struct {
	rank       int // at the other end
	id         uint64
	openedHere bool
}

type connection struct {
	next     uint64 // the number of the chunk that comes next; Tunnel.mu guards it
	incoming chan []byte
}

// New makes nothing until it is used. Any user of the host can connect to loopback, so admit must pass each such connection.
func New(ask Ask, admit func(net.Conn) error) *Tunnel { return &Tunnel{ask: ask, admit: admit} }

// start needs t.mu.
func (t *Tunnel) start() error {
	if t.closed {
		return fault.ErrDestroyed
	}
	if t.ctx == nil {
		t.ctx, t.cancel = context.WithCancel(context.Background())
		t.connections = map[key]*connection{}
	}
	return nil
}

// Offer lets the other ranks reach one TCP address as this rank would.
func (t *Tunnel) Offer(address string) error {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return fault.New(fault.InvalidArgument, "the address %q does not have the form host:port", address)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.target = address
	return t.start()
}

// Open returns a port on loopback that leads to the address which a rank has offered.
func (t *Tunnel) Open(rank int) (port int, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.start(); err != nil {
		return 0, err
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return 0, fault.Wrap(fault.System, err, "cannot listen for a tunnel to rank %d", rank)
	}
	disown := fork.OwnSocket(listener)
	context.AfterFunc(t.ctx, func() {
		disown()
		_ = listener.Close()
	})
	fault.Go(ignore, func() {
		for {
			socket, err := listener.Accept()
			if err != nil {
				return
			}
			if t.admit(socket) != nil {
				_ = socket.Close()
				continue
			}
			t.mu.Lock()
			t.add(key{rank, random.Uint64(), true}, func() (net.Conn, error) { return socket, nil })
			t.mu.Unlock()
		}
	})
	return listener.Addr().(*net.TCPAddr).Port, nil
}

// ignore is for a panic in a goroutine here. Its connection ends, and whoever uses that reports it.
func ignore(error) {}

// add needs t.mu.
func (t *Tunnel) add(k key, connect func() (net.Conn, error)) *connection {
	c := &connection{incoming: make(chan []byte, queuedChunks)}
	t.connections[k] = c
	fault.Go(ignore, func() {
		defer func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.connections[k] = nil // A chunk that comes twice must not open it again.
		}()
		socket, err := connect()
		if err != nil {
			t.send(k, 0, nil)
			return
		}
		t.carry(k, c, fork.Conn(socket))
	})
	return c
}

// carry returns once either end has closed.
func (t *Tunnel) carry(k key, c *connection, socket net.Conn) {
	ctx, cancel := context.WithCancel(t.ctx)
	defer cancel()
	fault.Go(ignore, func() {
		defer socket.Close()
		for {
			select {
			case data := <-c.incoming:
				if _, err := socket.Write(data); err != nil || len(data) == 0 {
					return
				}
			case <-ctx.Done():
				return
			}
		}
	})
	buffer := make([]byte, chunkBytes)
	for number := uint64(0); ; number++ {
		n, _ := socket.Read(buffer) // An error comes with no bytes, which end the connection.
		if !t.send(k, number, buffer[:n]) || n == 0 {
			return
		}
	}
}

// send reports whether the other end has taken a chunk.
func (t *Tunnel) send(k key, number uint64, data []byte) bool {
	q := &wire.Question{Kind: &wire.Question_Tunnel{Tunnel: &wire.TunnelChunk{Connection: k.id, OpenedHere: k.openedHere, Number: number, Data: data}}}
	for pace := new(backoff.Backoff); ; {
		answer := t.ask(t.ctx, k.rank, q)
		if _, alive := answer.GetKind().(*wire.Answer_Granted); !alive || answer.GetGranted() || !pace.Wait(t.ctx) {
			return answer.GetGranted()
		}
	}
}

// Answer takes a chunk, which may come twice. It does not block. For a connection that has ended, it only acknowledges the question.
func (t *Tunnel) Answer(from int, chunk *wire.TunnelChunk) *wire.Answer {
	t.mu.Lock()
	defer t.mu.Unlock()
	k := key{from, chunk.GetConnection(), !chunk.GetOpenedHere()}
	c, known := t.connections[k]
	if target := t.target; !known && !k.openedHere && target != "" && !t.closed {
		c = t.add(k, func() (net.Conn, error) { return new(net.Dialer).DialContext(t.ctx, "tcp", target) })
	}
	if c == nil {
		return &wire.Answer{Kind: &wire.Answer_Acknowledged{Acknowledged: new(wire.Empty)}}
	}
	if chunk.GetNumber() == c.next && len(c.incoming) < queuedChunks {
		c.incoming <- chunk.GetData()
		c.next++
	}
	return &wire.Answer{Kind: &wire.Answer_Granted{Granted: chunk.GetNumber() < c.next}}
}

// Close ends every connection.
func (t *Tunnel) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	if t.cancel != nil {
		t.cancel()
	}
}
