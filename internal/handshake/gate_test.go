package handshake

import (
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// exhausted is a listener whose process is out of descriptors at first.
type exhausted struct {
	*net.TCPListener
	refusals int
}

func (l *exhausted) Accept() (net.Conn, error) {
	if l.refusals--; l.refusals >= 0 {
		return nil, syscall.EMFILE
	}
	return l.TCPListener.Accept()
}

func TestServeOutlastsFailedAcceptsAndPanics(t *testing.T) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	gate, ended := NewGate(&exhausted{listener, 3}), make(chan struct{})
	var visits atomic.Int32
	go func() {
		defer close(ended)
		gate.Serve(func(v *Visitor) {
			if visits.Add(1) == 1 {
				panic("a bug")
			}
			_, _ = v.Write([]byte("answer"))
		})
	}()
	for _, want := range []string{"", "answer"} {
		conn, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		_ = conn.SetDeadline(time.Now().Add(Timeout))
		if got, err := io.ReadAll(conn); err != nil || string(got) != want {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
		_ = conn.Close()
	}
	_ = gate.Close()
	<-ended
}
