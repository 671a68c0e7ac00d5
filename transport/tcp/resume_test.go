package tcp

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/pkg/errors"

	"goccl/internal/codec"
	"goccl/internal/handshake"
	"goccl/internal/netif"
	"goccl/internal/relay"
	"goccl/transport"
	"goccl/transport/linktest"
)

// middlebox stands before a network's listener. It can reset connections, damage their bytes, and refuse new ones.
type middlebox struct {
	refuses atomic.Bool
	damages atomic.Int32 // so many of the next large reads

	mu    sync.Mutex
	pairs [][2]*net.TCPConn
}

// distant opens a network that takes itself for one on a machine of its own, and that others reach only through a middlebox.
func distant(t *testing.T, machine byte, o Options) (linktest.Endpoint, *middlebox) {
	e, box := linktest.NewEndpoint(t, opener(o)), new(middlebox)
	n := e.Network.(*Network)
	front, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = front.Close() })
	back := &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(n.address.Port)}
	n.address = netif.MakeAddress(netif.NetworkID{machine}, front.Addr().(*net.TCPAddr).AddrPort().Port(), netip.MustParseAddr("127.0.0.1"))
	go func() {
		for {
			outer, err := front.AcceptTCP()
			if err != nil {
				return
			}
			inner, err := net.DialTCP("tcp", nil, back)
			if err != nil || box.refuses.Load() {
				resetAll(outer, inner)
				continue
			}
			box.mu.Lock()
			box.pairs = append(box.pairs, [2]*net.TCPConn{outer, inner})
			box.mu.Unlock()
			go box.copy(inner, outer)
			go box.copy(outer, inner)
		}
	}()
	return e, box
}

func resetAll(conns ...*net.TCPConn) {
	for _, c := range conns {
		if c != nil {
			_, _ = c.SetLinger(0), c.Close()
		}
	}
}

func (b *middlebox) copy(to, from *net.TCPConn) {
	for buffer := make([]byte, 64<<10); ; {
		n, err := from.Read(buffer)
		if n > 4000 && b.damages.Load() > 0 {
			b.damages.Add(-1)
			buffer[n/2] ^= 4
		}
		if err == nil {
			_, err = to.Write(buffer[:n])
		}
		switch {
		case errors.Is(err, io.EOF):
			_ = to.CloseWrite()
			return
		case errors.Is(err, net.ErrClosed): // Only that end is to know.
			return
		case err != nil:
			resetAll(to, from)
			return
		}
	}
}

// reset ends every connection: at the dialer if ends has bit 0, and at the listener if it has bit 1.
func (b *middlebox) reset(ends int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, pair := range b.pairs {
		for end, c := range pair {
			if ends>>end&1 != 0 {
				resetAll(c)
			}
		}
	}
	b.pairs = nil
}

func payloadOf(number int) []byte {
	rng := rand.New(rand.NewPCG(uint64(number), 0))
	return bytes.Repeat([]byte{byte(number), byte(number >> 8)}, rng.IntN(transport.SlotSize/2>>rng.IntN(10)))
}

// exchange has both ends send so many frames, and checks that each arrives once, whole and in order. It calls meanwhile as it goes.
func exchange(t *testing.T, a, b transport.Remote, frames int, meanwhile func()) {
	t.Helper()
	var sent, received [2]int
	for deadline := time.Now().Add(time.Minute); received != [2]int{frames, frames}; {
		moved := false
		for end, l := range []transport.Remote{a, b} {
			if data := payloadOf(sent[end]); sent[end] < frames &&
				l.(transport.ZeroCopy).Lend(transport.Header{uint64(sent[end])}, unsafe.Pointer(unsafe.SliceData(data)), len(data)) {
				sent[end]++
			}
			l.Flush()
			var f transport.Frame
			if !l.Receive(&f) {
				continue
			}
			if f.Header[0] != uint64(received[end]) || !bytes.Equal(unsafe.Slice((*byte)(f.Payload()), f.Len), payloadOf(received[end])) {
				t.Fatalf("frame %d came as number %d, with %d bytes", received[end], f.Header[0], f.Len)
			}
			l.Release(f.Slot)
			received[end], moved = received[end]+1, true
			meanwhile()
		}
		if time.Now().After(deadline) {
			t.Fatalf("sent %v, received %v: %v; %v", sent, received, a.Err(), b.Err())
		}
		if !moved {
			time.Sleep(100 * time.Microsecond)
		}
	}
}

func connectBoth(t *testing.T, a, b linktest.Endpoint, secret byte) (transport.Remote, transport.Remote) {
	_, first := a.Reach(t, b, handshake.Secret{secret})
	_, second := b.Reach(t, a, handshake.Secret{secret})
	return first, second
}

func TestFramesSurviveResetsAndDamage(t *testing.T) {
	for streams := 1; streams <= 3; streams += 2 {
		a, beforeA := distant(t, 1, Options{Streams: streams, Compression: codec.On})
		b, beforeB := distant(t, 2, Options{Streams: streams, Compression: codec.Off})
		first, second := connectBoth(t, a, b, 1)
		rng := rand.New(rand.NewPCG(uint64(streams), 1))
		exchange(t, first, second, 1500, func() {
			switch box := []*middlebox{beforeA, beforeB}[rng.IntN(2)]; rng.IntN(200) {
			case 0, 1:
				box.reset(1 + rng.IntN(3))
			case 2:
				box.damages.Add(1)
			}
		})
		if s := first.(transport.Resuming).Stats(); s.Reconnections == 0 || s.Saved == 0 || first.Err() != nil {
			t.Errorf("the link has %+v and the error %v", s, first.Err())
		}
	}
}

func TestAcknowledgedFramesAreFreed(t *testing.T) {
	a, _ := distant(t, 1, Options{})
	b, _ := distant(t, 2, Options{})
	from, sender := a.Reach(t, b, handshake.Secret{1})
	_, receiver := b.Reach(t, a, handshake.Secret{1})
	for range 2 * keptBytes / transport.SlotSize { // Nothing but acknowledgements goes back.
		eventually(t, "room", func() bool { return !sender.Receive(new(transport.Frame)) && !sender.(*link).full() })
		post(from, transport.SlotSize)
		for f := new(transport.Frame); !receiver.Receive(f); {
			time.Sleep(10 * time.Microsecond)
		}
	}
	post(from, 8)
	eventually(t, "arrival", func() bool { return receiver.Receive(new(transport.Frame)) })
	own, theirs := sender.(transport.Resuming), receiver.(transport.Resuming)
	if sent, some := own.Unconfirmed(); !some || sent != theirs.Received() {
		t.Errorf("%d frames were sent, and %d received; unconfirmed: %v", sent, theirs.Received(), some)
	}
	own.Confirm(theirs.Received())
	if _, some := own.Unconfirmed(); some {
		t.Error("frames are still kept")
	}
}

func TestALinkGivesUpOnlyAfterItsTimeoutAndThenServesANewUser(t *testing.T) {
	a, beforeA := distant(t, 1, Options{Timeout: 300 * time.Millisecond})
	b, beforeB := distant(t, 2, Options{Timeout: 300 * time.Millisecond})
	first, second := connectBoth(t, a, b, 1)
	exchange(t, first, second, 5, func() {})
	second.(*link).Confirm(first.(*link).Received()) // or it would repeat them to the new link, whose users ignore an old communicator
	broke := time.Now()
	for _, box := range []*middlebox{beforeA, beforeB} {
		box.refuses.Store(true)
		box.reset(3)
	}
	eventually(t, "an error", func() bool { return !first.Receive(new(transport.Frame)) && first.Err() != nil })
	if time.Since(broke) < 300*time.Millisecond || !strings.Contains(first.Err().Error(), "127.0.0.1:") {
		t.Errorf("after %v: %v", time.Since(broke), first.Err())
	}
	beforeA.refuses.Store(false)
	beforeB.refuses.Store(false)
	first.Close() // Only one end drops its link, so the two disagree on its past.
	first, second = connectBoth(t, a, b, 2)
	if err := first.Err(); err != nil {
		t.Error("the new user has inherited ", err)
	}
	exchange(t, first, second, 20, func() {})
}

func TestEndlessDamageIsAnError(t *testing.T) {
	a, beforeA := distant(t, 1, Options{Timeout: 200 * time.Millisecond})
	b, beforeB := distant(t, 2, Options{Timeout: 200 * time.Millisecond})
	beforeA.damages.Store(1 << 30)
	beforeB.damages.Store(1 << 30)
	from, _ := a.Reach(t, b, handshake.Secret{1})
	_, receiver := b.Reach(t, a, handshake.Secret{1})
	post(from, transport.SlotSize)
	eventually(t, "an error", func() bool {
		if receiver.Receive(new(transport.Frame)) {
			t.Fatal("a damaged frame came through")
		}
		return errors.Is(receiver.Err(), transport.ErrDamaged)
	})
}

func startRelay(t *testing.T) relay.Server {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server, listener := relay.Server{Address: socket.Addr().String(), Key: handshake.Secret{9}}, handshake.NewListener(socket)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for pairs := relay.NewSwitch(server.Key); ; {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go pairs.Serve(t.Context(), conn.(*handshake.Conn))
		}
	}()
	return server
}

func allowIndirect(t *testing.T, first, second *link) {
	server, secret := startRelay(t), handshake.Secret{1}
	for _, ends := range [][2]*link{{first, second}, {second, first}} {
		ends[0].network.AllowIndirect(secret.Name(), Indirect{
			Ask: func(_ transport.Remote, request []byte) { ends[1].network.CallBack(ends[1], secret, request) }, Relay: server,
		})
	}
}

// One direction can then be dialed, and the other must be called back.
func TestALinkLeavesTheRelayOnceItCan(t *testing.T) {
	t.Parallel()
	a, beforeA := distant(t, 1, Options{})
	b, beforeB := distant(t, 2, Options{})
	beforeA.refuses.Store(true)
	beforeB.refuses.Store(true)
	first, second := connectBoth(t, a, b, 1)
	allowIndirect(t, first.(*link), second.(*link))
	exchange(t, first, second, 2, func() {})
	l := second.(*link)
	l.mu.Lock()
	if !l.relayed || l.out[0].protected == nil { // Both of its sockets are on loopback, as with a forwarded port.
		t.Error("the frames did not go encrypted through the relay")
	}
	l.mu.Unlock()
	beforeB.refuses.Store(false)
	eventually(t, "direct streams", func() bool {
		exchange(t, first, second, 2, func() { time.Sleep(20 * time.Millisecond) })
		return !first.(*link).Stats().Relayed && !second.(*link).Stats().Relayed
	})
}

func TestResetsOfAnIdleLinkAreNoError(t *testing.T) {
	a, beforeA := distant(t, 1, Options{Timeout: time.Second})
	b, beforeB := distant(t, 2, Options{Timeout: time.Second})
	first, second := connectBoth(t, a, b, 1)
	exchange(t, first, second, 2, func() {})
	for began := time.Now(); time.Since(began) < 1500*time.Millisecond; {
		before, pause := first.(*link).Stats().Reconnections, 25*time.Millisecond
		eventually(t, "new streams", func() bool {
			beforeA.reset(3)
			beforeB.reset(3)
			second.Receive(new(transport.Frame))
			pause *= 2 // or on a slow machine, every handshake would be reset
			time.Sleep(pause)
			return first.(*link).Stats().Reconnections > before
		})
	}
	eventually(t, "no error", func() bool { return !second.Receive(new(transport.Frame)) && second.Err() == nil })
}

func TestPeersThatCannotBeDialed(t *testing.T) {
	for name, relayed := range map[string]bool{"one calls back": false, "both use the relay": true} {
		t.Run(name, func(t *testing.T) {
			a, beforeA := distant(t, 1, Options{})
			b, beforeB := distant(t, 2, Options{})
			beforeA.refuses.Store(true)
			beforeB.refuses.Store(relayed)
			first, second := connectBoth(t, a, b, 1)
			allowIndirect(t, first.(*link), second.(*link))
			frames := 0
			exchange(t, first, second, 300, func() {
				frames++
				if frames%100 == 0 {
					beforeB.reset(3)
				}
			})
			eventually(t, "the right way", func() bool { // A reset may have spoilt a dial, and sent the link to the relay for a while.
				exchange(t, first, second, 2, func() { time.Sleep(20 * time.Millisecond) })
				return second.(*link).Stats().Relayed == relayed
			})
			m, err := b.Network.(*Network).Measure(t.Context(), second, true)
			if err != nil || m.Dialed || m.Speed <= 0 || m.RoundTrip <= 0 {
				t.Errorf("measured %+v, %v", m, err)
			}
		})
	}
}

func TestMeasuringAPeerOutOfReachSaysWhatWasTried(t *testing.T) {
	a, _ := distant(t, 1, Options{})
	b, beforeB := distant(t, 2, Options{})
	beforeB.refuses.Store(true)
	first, _ := connectBoth(t, a, b, 1)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := a.Network.(*Network).Measure(ctx, first, false); err == nil || !strings.Contains(err.Error(), "tried 127.0.0.1:") {
		t.Errorf("got %v", err)
	}
}
