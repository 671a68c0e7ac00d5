package tcp

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/codec"
	"goccl/internal/handshake"
	"goccl/internal/netif"
	"goccl/transport"
	"goccl/transport/linktest"
)

func opener(o Options) linktest.Opener {
	return func(t *testing.T, doorbell transport.Doorbell) transport.Network {
		n, err := Open(doorbell, o)
		if err != nil {
			t.Fatal(err)
		}
		n.usesWriter = true // however few cores there are
		return n
	}
}

func TestConformanceWithEachOption(t *testing.T) {
	for name, o := range map[string]Options{
		"one stream": {}, "three streams": {Streams: 3}, "TLS": {TLS: handshake.EncryptAll}, "TLS on two streams": {TLS: handshake.EncryptAll, Streams: 2},
		"compressed": {Compression: codec.On}, "compressed on two streams with TLS": {Compression: codec.On, TLS: handshake.EncryptAll, Streams: 2},
	} {
		t.Run(name, func(t *testing.T) { linktest.RunNetwork(t, opener(o)) })
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("never: ", what)
		}
	}
}

func post(e linktest.End, n int) {
	slot, _ := e.Reserve(n)
	e.Send(transport.Header{}, slot, n)
}

func descriptors() int {
	entries, _ := os.ReadDir("/proc/self/fd")
	return len(entries)
}

func TestALinkCostsNothingUntilUsedAndGoesWithItsPeer(t *testing.T) {
	a, b := linktest.NewEndpoint(t, opener(Options{})), linktest.NewEndpoint(t, opener(Options{}))
	from, sender := a.Reach(t, b, handshake.Secret{1})
	to, receiver := b.Reach(t, a, handshake.Secret{1})
	before := descriptors()
	sender.Flush()
	if receiver.Inbound() {
		t.Error("there is a stream already")
	}
	post(from, 8)
	eventually(t, "arrival", func() bool { return to.Receive(new(transport.Frame)) })
	eventually(t, "one connection", func() bool { return descriptors() == before+2 })
	a.Close()
	eventually(t, "the stream's end", func() bool { return !to.Receive(new(transport.Frame)) && !receiver.Inbound() })
	receiver.Close()
	if len(b.Network.(*Network).links) != 0 {
		t.Error("the link was kept")
	}
}

func TestEitherEndCanAskForTLS(t *testing.T) {
	a, b := linktest.NewEndpoint(t, opener(Options{TLS: handshake.EncryptAll})), linktest.NewEndpoint(t, opener(Options{}))
	first, _ := a.Reach(t, b, handshake.Secret{1})
	second, _ := b.Reach(t, a, handshake.Secret{1})
	for _, ends := range [][2]linktest.End{{first, second}, {second, first}} {
		post(ends[0], 8)
		eventually(t, "arrival", func() bool { return ends[1].Receive(new(transport.Frame)) })
		if ends[1].Link.(*link).in[0].pipe.protected == nil {
			t.Error("a direction is not encrypted")
		}
	}
}

func TestAPeerOutOfReachIsDescribed(t *testing.T) {
	a, b := linktest.NewEndpoint(t, opener(Options{Timeout: 50 * time.Millisecond})), linktest.NewEndpoint(t, opener(Options{}))
	from, sender := a.Reach(t, b, handshake.Secret{1})
	b.Close()
	post(from, 8)
	eventually(t, "an error", func() bool {
		err := sender.Err()
		return err != nil && strings.Contains(err.Error(), "127.0.0.1:") && strings.Contains(err.Error(), "refused")
	})
	if sender.Pending() != 1 {
		t.Error("the frame counts as sent")
	}
}

func TestProbesAreHarmless(t *testing.T) {
	a, b := linktest.NewEndpoint(t, opener(Options{})), linktest.NewEndpoint(t, opener(Options{}))
	from, _ := a.Reach(t, b, handshake.Secret{1})
	to, _ := b.Reach(t, a, handshake.Secret{1})
	address := b.Network.(*Network).address
	probes := make([]net.Conn, handshake.MaxUnauthenticated+5)
	for i := range probes {
		conn, err := net.Dial("tcp", address.Routes(address)[0].String())
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		probes[i] = conn
	}
	last := probes[len(probes)-1]
	_, _ = io.WriteString(last, "GET / HTTP/1.1\r\n\r\n")
	for _, conn := range []net.Conn{probes[0], last} {
		_ = conn.SetDeadline(time.Now().Add(handshake.Timeout / 2))
		if reply, err := io.ReadAll(conn); len(reply) > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("got %q, %v; want a hang-up", reply, err)
		}
	}
	post(from, 8)
	eventually(t, "arrival", func() bool { return to.Receive(new(transport.Frame)) })
}

func TestAFullPortRangeIsNamed(t *testing.T) {
	taken := linktest.NewEndpoint(t, opener(Options{})).Network.(*Network).address.Port
	_, err := Open(new(linktest.Doorbell), Options{Sockets: netif.Choice{Ports: netif.Ports{First: taken, Last: taken}}})
	if err == nil || !strings.Contains(err.Error(), "GOCCL_PORT_RANGE") {
		t.Errorf("got %v", err)
	}
}

// trickle gives its bytes a few at a time, with pauses.
type trickle struct {
	rest   []byte
	step   int
	paused bool
}

func (s *trickle) read(first, second []byte) (int, error) {
	if len(s.rest) == 0 {
		return 0, io.EOF
	}
	s.paused = !s.paused
	if s.paused {
		return 0, nil
	}
	part := s.rest[:min(s.step, len(s.rest))]
	n := copy(first, part)
	n += copy(second, part[n:])
	s.rest = s.rest[n:]
	return n, nil
}

// However the bytes are cut, the frames that come out are, written again, the beginning of what went in.
func FuzzStream(f *testing.F) {
	wire := func(p prefix, payload []byte) []byte {
		return append(bytes.Clone(unsafe.Slice((*byte)(unsafe.Pointer(&p)), prefixSize)), payload...)
	}
	var valid []byte
	for _, n := range []int{0, 5, 96, 97, 9000, 1} {
		valid = append(valid, wire(prefix{header: transport.Header{1, 2, 3}, length: uint32(n), next: 1}, bytes.Repeat([]byte{byte(n)}, n))...)
	}
	f.Add(valid, uint16(0))
	f.Add(valid, uint16(9999))
	f.Add(wire(prefix{length: transport.SlotSize + 1}, nil), uint16(7))
	f.Fuzz(func(t *testing.T, data []byte, step uint16) {
		s := stream{source: &trickle{rest: data, step: int(step) + 1}}
		var again []byte
		for {
			var frame transport.Frame
			ok, err := s.next(&frame, 2, nil)
			if err != nil {
				break
			}
			if ok {
				again = append(again, wire(s.prefix, unsafe.Slice((*byte)(frame.Payload()), frame.Len))...)
				transport.FreeHeapSlot(frame.Slot)
			}
		}
		if !bytes.HasPrefix(data, again) || bytes.Equal(data, valid) && len(again) != len(valid) {
			t.Errorf("%d bytes came out as %d others", len(data), len(again))
		}
	})
}

func TestALatePeerIsStillReachedByItsFirstAddress(t *testing.T) {
	for delay := range 30 {
		a, b := linktest.NewEndpoint(t, opener(Options{})), linktest.NewEndpoint(t, opener(Options{}))
		peer := b.Network.(*Network)
		peer.address = netif.MakeAddress(netif.NetworkID{9}, peer.address.Port,
			netip.MustParseAddr("127.0.0.2"), netip.MustParseAddr("127.0.0.3"), netip.MustParseAddr("127.0.0.4"))
		b.Admit(handshake.Secret{1})
		from, sender := a.Reach(t, b, handshake.Secret{1})
		start := time.Now()
		post(from, 8)
		time.Sleep(time.Duration(delay) * 100 * time.Microsecond)
		b.Reach(t, a, handshake.Secret{1})
		eventually(t, "the frame leaves", func() bool { return sender.Pending() == 0 })
		inTime := time.Since(start) < 25*time.Millisecond // after that a second route is tried, rightly
		if to, _ := unix.Getpeername(sender.(*link).out[0].fd); to.(*unix.SockaddrInet4).Addr[3] != 2 && inTime {
			t.Fatalf("it went to %v", to)
		}
	}
}
