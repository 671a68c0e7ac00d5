package tunnel

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"

	"goccl/core/internal/control/wire"
)

// pair returns two ranks' ends. Every question arrives twice, as one may after a reset.
func pair(t *testing.T) (ends [2]*Tunnel) {
	for rank := range ends {
		ends[rank] = New(func(_ context.Context, to int, q *wire.Question) *wire.Answer {
			chunk := q.GetTunnel()
			chunk.Data = bytes.Clone(chunk.GetData()) // as sending it would
			ends[to].Answer(rank, chunk)
			return ends[to].Answer(rank, chunk)
		}, func(net.Conn) error { return nil })
		t.Cleanup(ends[rank].Close)
	}
	return ends
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func echo(t *testing.T) (address string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func(conn net.Conn) {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}(conn)
		}
	}()
	return listener.Addr().String()
}

func dial(t *testing.T, end *Tunnel) net.Conn {
	port, err := end.Open(0)
	must(t, err)
	conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", port))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestConnectionsCarryTheirOwnBytesOnce(t *testing.T) {
	ends := pair(t)
	must(t, ends[0].Offer(echo(t)))
	var running sync.WaitGroup
	for seed := range byte(4) {
		conn, sent, got := dial(t, ends[1]), make([]byte, 3<<20), make([]byte, 3<<20)
		_, _ = rand.NewChaCha8([32]byte{seed}).Read(sent)
		running.Go(func() { _, _ = conn.Write(sent) })
		running.Go(func() {
			if _, err := io.ReadFull(conn, got); err != nil || !bytes.Equal(got, sent) {
				t.Errorf("connection %d got other bytes: %v", seed, err)
			}
		})
	}
	running.Wait()
}

func TestAConnectionEndsIfItLeadsNowhere(t *testing.T) {
	for name, prepare := range map[string]func(*Tunnel){
		"nothing is offered": func(*Tunnel) {},
		"the rank has closed": func(end *Tunnel) {
			must(t, end.Offer(echo(t)))
			end.Close()
		},
	} {
		ends := pair(t)
		prepare(ends[0])
		conn := dial(t, ends[1])
		_, _ = conn.Write([]byte("hello"))
		if n, err := conn.Read(make([]byte, 1)); err == nil {
			t.Errorf("when %s, it read %d bytes", name, n)
		}
	}
}

func TestAnOfferNeedsAPort(t *testing.T) {
	if pair(t)[0].Offer("localhost") == nil {
		t.Error("it was taken")
	}
}

func TestAConnectionThatIsNotAdmittedIsClosed(t *testing.T) {
	ends := pair(t)
	must(t, ends[0].Offer(echo(t)))
	ends[1].admit = func(net.Conn) error { return io.ErrClosedPipe }
	conn := dial(t, ends[1])
	_, _ = conn.Write([]byte{1}) // It may be closed already.
	if n, _ := conn.Read(make([]byte, 1)); n != 0 {
		t.Error("it has reached the offered address")
	}
}
