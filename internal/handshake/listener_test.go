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
	l.refusals--
	if l.refusals >= 0 {
		return nil, syscall.EMFILE
	}
	return l.TCPListener.Accept()
}

func TestServeOutlastsFailedAcceptsAndPanics(t *testing.T) {
	socket, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	listener, ended := NewListener(&exhausted{socket, 3}), make(chan struct{})
	var visits atomic.Int32
	go func() {
		defer close(ended)
		listener.Serve(func(v *Conn) {
			if visits.Add(1) == 1 {
				panic("a bug")
			}
			_, _ = v.Write([]byte("answer"))
		})
	}()
	for _, want := range []string{"", "answer"} {
		conn, err := net.Dial("tcp", socket.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		_ = conn.SetDeadline(time.Now().Add(Timeout))
		if got, err := io.ReadAll(conn); err != nil || string(got) != want {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
		_ = conn.Close()
	}
	_ = listener.Close()
	<-ended
}

// stalling is a dialer on a slow network: its second message, the proof, waits until it is let go.
type stalling struct {
	net.Conn
	writes  int
	waiting chan<- struct{}
	resume  <-chan struct{}
}

func (s *stalling) Write(b []byte) (int, error) {
	s.writes++
	if s.writes == 2 {
		s.waiting <- struct{}{}
		<-s.resume
	}
	return s.Conn.Write(b)
}

func TestARushOfSlowRanksIsNotDropped(t *testing.T) {
	socket, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	var keys Keyring
	keys.Add(Secret{1})
	listener := NewListener(socket)
	defer listener.Close()
	const ranks = 2 * MaxUnauthenticated
	results, waiting, resume := make(chan error, 2*ranks), make(chan struct{}), make(chan struct{})
	go listener.Serve(func(v *Conn) {
		_, _, err := keys.AcceptRemote(v, EncryptRemote)
		results <- err
	})
	for range ranks {
		conn, err := net.Dial("tcp", socket.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		go func() { results <- Dial(&stalling{Conn: conn, waiting: waiting, resume: resume}, Secret{1}) }()
		select {
		case <-waiting:
		case err := <-results:
			t.Fatal("a handshake ended early: ", err)
		}
	}
	close(resume)
	for range 2 * ranks {
		if err := <-results; err != nil {
			t.Fatal(err)
		}
	}
}
