package collnet

// A member dials a server, sends Magic, and proves the token. It then sends a hello, and gets a reply. What follows is frames both ways,
// or a measurement.

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync/atomic"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/host"
	"goccl/internal/codec"
	"goccl/internal/fork"
	"goccl/internal/handshake"
)

// Magic begins a connection to a reducing server, which shares its port with other services.
const Magic = "SUM"

// sessionID is equal for the members of one epoch of one communicator, and cannot be guessed by another job.
type sessionID [32]byte

type hello struct {
	Protocol    uint32
	MeasureFor  int64 // nanoseconds; if it is not zero, the connection only measures, and the fields below are unused
	Session     sessionID
	Member      uint32
	Compression codec.Mode
	Speed       float64 // of the server's link, as the job has measured it
	terms
}

// terms are the same in all hellos of a session.
type terms struct {
	Members, Ranks    uint32
	Window, TileBytes uint32 // the most tiles that a member has under way, and their largest size
}

type helloReply struct {
	Admission admission
	Server    uint32 // random, and never zero
}

type admission uint8

const (
	admitted admission = iota
	doesNotReduce
	otherVersion
	full
	invalid
)

func (v admission) Error() string {
	return map[admission]string{
		doesNotReduce: "it was started without --reduce", otherVersion: "it runs another version of goccl",
		full: "other jobs take all of its memory", invalid: "it finds the request invalid",
	}[v]
}

// conn is one end of a connection. One goroutine may read it while another writes.
type conn struct {
	socket   net.Conn // closing this never blocks, unlike closing TLS
	stream   io.Reader
	out      *bufio.Writer
	received atomic.Uint64 // counts the reads that have returned

	tcp    net.Conn // the kernel's socket, for its options
	server uint32   // from the reply, at a member's end
}

func newConn(socket, protected net.Conn) *conn {
	const tlsRecord = 16 << 10
	return &conn{socket: socket, stream: protected, out: bufio.NewWriterSize(protected, tlsRecord)}
}

// Read counts, so that others can see whether the connection is silent.
func (c *conn) Read(b []byte) (int, error) {
	defer c.received.Add(1)
	return c.stream.Read(b)
}

func (c *conn) close() { _ = c.socket.Close() }

// reset closes the connection, and drops what it has yet to send. That would only take the link from what follows.
func (c *conn) reset() {
	_ = c.tcp.(*net.TCPConn).SetLinger(0) // It fails only if the socket is closed already.
	c.close()
}

func (c *conn) send(message any) error {
	_ = binary.Write(c.out, binary.LittleEndian, message) // Flush repeats any error.
	return errors.WithStack(c.out.Flush())
}

func (c *conn) receive(message any) error {
	return errors.WithStack(binary.Read(c, binary.LittleEndian, message))
}

// pack returns a frame as it is to travel.
func pack(f *frame, policy *codec.Policy) *frame {
	packed := *f
	packed.Compressed = policy.Compress(f.payload, func(encoded []byte) { packed.payload = slices.Clone(encoded) })
	packed.Length = uint32(len(packed.payload))
	return &packed
}

func (c *conn) writeFrame(packed *frame) error {
	_ = binary.Write(c.out, binary.LittleEndian, packed.head) // Flush repeats any error.
	_, _ = c.out.Write(packed.payload)
	return errors.WithStack(c.out.Flush())
}

func (c *conn) readHead() (h head, err error) {
	if err := c.receive(&h); err != nil {
		return h, err
	}
	if !h.isValid() || !h.Compressed && int(h.Length) != h.bytes() {
		return h, errors.New("a frame is not valid")
	}
	return h, nil
}

func (c *conn) readPayload(h head) (*frame, error) {
	payload := make([]byte, h.Length)
	if _, err := io.ReadFull(c, payload); err != nil || !h.Compressed {
		return &frame{h, payload}, errors.WithStack(err)
	}
	h.Compressed = false
	f := &frame{h, make([]byte, h.bytes())}
	return f, codec.Decode(f.payload, payload)
}

// credentials are how the two ends know each other.
type credentials struct {
	key      handshake.Secret
	encrypt  handshake.Encryption
	sameUser bool // there is no token, so anyone could prove the key
}

func credentialsOf(settings *config.Settings) credentials {
	return credentials{control.TokenKey(settings.Token), settings.TLS, settings.Token == ""}
}

func (with credentials) checkUser(socket net.Conn) error {
	if with.sameUser && control.CheckSameUser(socket) != nil {
		return errors.New("without GOCCL_TOKEN, a server must belong to the same user of the same host")
	}
	return nil
}

// dial returns a connection whose hello has been accepted.
func (with credentials) dial(ctx context.Context, address string, h hello) (*conn, error) {
	raw, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	socket := fork.Conn(raw)
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	c, err := with.greet(socket, h)
	if stillOpen := stop(); !stillOpen {
		err = errors.New("it does not answer")
	}
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	c.tcp = raw
	return c, nil
}

func (with credentials) greet(socket net.Conn, h hello) (*conn, error) {
	if _, err := io.WriteString(socket, Magic); err != nil {
		return nil, errors.WithStack(err)
	}
	protected, err := handshake.DialRemote(socket, with.key, with.encrypt)
	if errors.Is(err, handshake.ErrRefused) {
		return nil, errors.New("it has another GOCCL_TOKEN, or is not a goccl server")
	}
	if err == nil {
		err = with.checkUser(socket)
	}
	if err != nil {
		return nil, err
	}
	c, answer := newConn(socket, protected), helloReply{}
	h.Protocol = host.Protocol
	if err := c.send(h); err != nil {
		return nil, err
	}
	if err := c.receive(&answer); err != nil {
		return nil, err
	}
	if answer.Admission != admitted {
		return nil, answer.Admission
	}
	c.server = answer.Server
	return c, nil
}
