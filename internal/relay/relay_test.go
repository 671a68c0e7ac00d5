package relay

import (
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"goccl/internal/handshake"
)

func serve(t *testing.T) (Server, *Switch) {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	listener, key := handshake.NewListener(socket), handshake.Secret{1}
	t.Cleanup(func() { _ = listener.Close() })
	s := NewSwitch(key)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go s.Serve(t.Context(), conn.(*handshake.Conn))
		}
	}()
	return Server{socket.Addr().String(), key}, s
}

// meet returns nil for a side that has failed.
func meet(ctx context.Context, servers [2]Server, ids [2]PairID, sides [2]Side) (a, b *net.TCPConn) {
	first := make(chan *net.TCPConn)
	go func() {
		conn, _ := servers[0].Connect(ctx, ids[0], sides[0])
		first <- conn
	}()
	b, _ = servers[1].Connect(ctx, ids[1], sides[1])
	return <-first, b
}

func TestOneEndEndsAsTheOtherHas(t *testing.T) {
	server, _ := serve(t)
	for _, resets := range []bool{false, true} {
		a, b := meet(t.Context(), [2]Server{server, server}, [2]PairID{}, [2]Side{Dialer, Listener})
		_, _ = a.Write([]byte("hello"))
		text := make([]byte, 5)
		if _, err := io.ReadFull(b, text); string(text) != "hello" {
			t.Fatal(text, err)
		}
		want := io.EOF
		if resets {
			want = syscall.ECONNRESET
			_ = a.SetLinger(0)
		}
		_ = a.Close()
		if _, err := b.Read(text); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
		_ = b.Close()
	}
}

func TestOnlyTwoSidesWithOnePairIDAndTheKeyConnect(t *testing.T) {
	for name, c := range map[string]struct {
		key  handshake.Secret
		id   PairID
		side Side
	}{
		"another key": {handshake.Secret{2}, PairID{}, Listener}, "another id": {handshake.Secret{1}, PairID{1}, Listener},
		"the same side": {handshake.Secret{1}, PairID{}, Dialer},
	} {
		server, s := serve(t)
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		a, b := meet(ctx, [2]Server{server, {server.Address, c.key}}, [2]PairID{{}, c.id}, [2]Side{Dialer, c.side})
		cancel()
		if pairs, _ := s.Stats(); a != nil || b != nil || pairs > 0 {
			t.Errorf("they met with %s", name)
		}
	}
}
