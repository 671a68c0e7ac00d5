package handshake

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
)

// tape is a connection that plays back what was written to it, in pieces, with a timeout before each. Like a peer that has
// nothing more to say, it never ends.
type tape struct {
	net.Conn
	rest   []byte
	step   int
	paused bool
}

var errSilence = errors.New("the reader would wait for ever")

func (t *tape) Write(b []byte) (int, error) {
	t.rest = append(t.rest, b...)
	return len(b), nil
}

func (t *tape) Read(b []byte) (int, error) {
	if len(t.rest) == 0 {
		return 0, errSilence
	}
	t.paused = !t.paused
	if t.paused {
		return 0, os.ErrDeadlineExceeded
	}
	n := copy(b, t.rest[:min(t.step, len(t.rest))])
	t.rest = t.rest[n:]
	return n, nil
}

func record(t testing.TB, writes ...[]byte) []byte {
	wire := new(tape)
	conn := &checksummed{Conn: wire}
	for _, b := range writes {
		if n, err := conn.Write(b); n != len(b) || err != nil {
			t.Fatal(n, err)
		}
	}
	return wire.rest
}

// replay returns all that can be read of a recording, and what stopped the reader.
func replay(wire []byte, step int) (read []byte, err error) {
	conn := &checksummed{Conn: &tape{rest: wire, step: step}}
	for buffer := make([]byte, 5000); err == nil || errors.Is(err, os.ErrDeadlineExceeded); {
		var n int
		n, err = conn.Read(buffer)
		read = append(read, buffer[:n]...)
	}
	if n, again := conn.Read(make([]byte, 1)); n > 0 || !errors.Is(again, err) {
		return read, errors.New("the error did not last")
	}
	return read, err
}

func TestChecksumIsCRC32C(t *testing.T) {
	// The check value in the catalogues of CRCs.
	if got := Checksum(Checksum(0, []byte("1234")), []byte("56789")); got != 0xe3069283 {
		t.Errorf("got %#x", got)
	}
}

func TestRecordsSurviveAnyCutting(t *testing.T) {
	random := rand.NewChaCha8([32]byte{1})
	rng := rand.New(random)
	sizes := []int{0, 1, smallBuffer - recordOverhead, smallBuffer - recordOverhead + 1, maxPayload, maxPayload + 1, 3 * largeBuffer}
	for _, step := range []int{3, 100, 1448, 70_000, 1 << 30} {
		var writes [][]byte
		for range 20 {
			b := make([]byte, sizes[rng.IntN(len(sizes))])
			_, _ = random.Read(b)
			writes = append(writes, b)
		}
		got, err := replay(record(t, writes...), step)
		if !bytes.Equal(got, slices.Concat(writes...)) || !errors.Is(err, errSilence) {
			t.Errorf("in steps of %d: %d bytes, and %v", step, len(got), err)
		}
	}
}

func TestEveryFlippedBitIsFoundWithoutWaiting(t *testing.T) {
	first, second := []byte("the first record"), bytes.Repeat([]byte("the last one "), 9)
	wire := record(t, first, second)
	for bit := range 8 * len(wire) {
		damaged := bytes.Clone(wire)
		damaged[bit/8] ^= 1 << (bit % 8)
		var want []byte
		if bit/8 >= len(first)+recordOverhead {
			want = first
		}
		if got, err := replay(damaged, 7); !bytes.Equal(got, want) || !errors.Is(err, ErrDamaged) {
			t.Fatalf("with bit %d flipped: %q, and %v", bit, got, err)
		}
	}
}

func TestALostOrRepeatedRecordIsFound(t *testing.T) {
	wire := record(t, []byte("a"), []byte("b"), []byte("c"))
	records := slices.Collect(slices.Chunk(wire, 1+recordOverhead))
	for _, next := range []int{0, 2} {
		if got, err := replay(slices.Concat(records[0], records[next]), 100); string(got) != "a" || !errors.Is(err, ErrDamaged) {
			t.Errorf("record %d after the first gave %q, and %v", next, got, err)
		}
	}
}

// Whatever arrives, a reader gives out no more than that, and ends with one of two errors.
func FuzzRecords(f *testing.F) {
	f.Add(record(f, []byte("one"), make([]byte, 3000)), uint16(9))
	f.Fuzz(func(t *testing.T, wire []byte, step uint16) {
		got, err := replay(wire, int(step)+1)
		if len(got) > len(wire) || !errors.Is(err, ErrDamaged) && !errors.Is(err, errSilence) {
			t.Errorf("%d bytes gave %d, and %v", len(wire), len(got), err)
		}
	})
}

// addressed is a connection in memory that claims to be TCP.
type addressed struct {
	net.Conn
	local, remote string
}

func (a addressed) LocalAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(a.local))
}

func (a addressed) RemoteAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(a.remote))
}

func layersOf(conn net.Conn) string {
	switch c := conn.(type) {
	case *tls.Conn:
		return "TLS " + layersOf(c.NetConn())
	case *checksummed:
		return "checksums " + layersOf(c.Conn)
	default:
		return "TCP"
	}
}

func TestAConnectionGetsWhatEitherEndAsksFor(t *testing.T) {
	const here, there, plain, checked, encrypted = "192.0.2.1:1", "192.0.2.2:2", "TCP", "checksums TCP", "TLS checksums TCP"
	var keys Keyring
	keys.Add(Secret{1})
	for _, c := range []struct {
		from, to         string
		dialer, listener Encryption
		want             string
	}{
		{here, there, EncryptRemote, EncryptRemote, encrypted},
		{"[2001:db8::1]:1", "[2001:db8::2]:2", EncryptRemote, EncryptRemote, encrypted},
		{here, there, EncryptNone, EncryptRemote, encrypted},
		{here, there, EncryptRemote, EncryptNone, encrypted},
		{here, there, EncryptNone, EncryptNone, checked},
		{here, "192.0.2.1:2", EncryptRemote, EncryptRemote, plain},
		{"127.0.0.1:1", "127.0.0.2:2", EncryptRemote, EncryptNone, plain},
		{"[::1]:1", "[::1]:2", EncryptRemote, EncryptRemote, plain},
		{"127.0.0.1:1", "127.0.0.1:2", EncryptNone, EncryptAll, encrypted},
	} {
		dialer, listener := net.Pipe()
		go func() {
			defer listener.Close()
			if conn, _, err := keys.AcceptRemote(addressed{listener, c.to, c.from}, c.listener); err == nil {
				_, _ = io.WriteString(conn, layersOf(conn))
			}
		}()
		conn, err := DialRemote(addressed{dialer, c.from, c.to}, Secret{1}, c.dialer)
		theirs, _ := io.ReadAll(conn)
		if err != nil || layersOf(conn) != c.want || string(theirs) != c.want {
			t.Errorf("%+v: the dialer has %s, and the listener %s; %v", c, layersOf(conn), theirs, err)
		}
		_ = dialer.Close()
	}
}
