package tcp

import (
	"bufio"
	"bytes"
	"net"
	"sync"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

// protected runs a pipe's bytes through the checksums and the TLS that the handshake agreed on. Those layers expect a
// socket that blocks, so a wire stands below them. It collects all that they write, and when there is nothing to read it
// gives an error after which they can try again.
type protected struct {
	conn    net.Conn // the top layer
	wire    *wire
	drained bool // the layers have used up all that had arrived
	encoded int  // how many of the user's bytes are in the wire's outbox, encoded
}

// outbox holds one write until the kernel has taken all of it. Outboxes are pooled, so that an idle pipe has none.
type outbox struct {
	plain  *bufio.Writer // joins small frames into one record
	unsent bytes.Buffer
}

// tlsRecordSize is the most that a record of TLS holds.
const tlsRecordSize = 16 << 10

var outboxes = sync.Pool{New: func() any { return &outbox{plain: bufio.NewWriterSize(nil, tlsRecordSize)} }}

// errWouldWait is temporary, which lets TLS read again.
var errWouldWait error = unix.EAGAIN

// read returns 0 and no error if it would have to wait.
func (p *protected) read(b []byte) (int, error) {
	if p.drained && p.wire.pipe.wouldWait() {
		return 0, nil // an idle link is polled often, and TLS allocates at each attempt
	}
	n, err := p.conn.Read(b)
	p.drained = n == 0 && errors.Is(err, errWouldWait)
	if n > 0 || p.drained {
		return n, nil // the layers repeat an error that lasts
	}
	return 0, err
}

// write encodes the parts, and sends what the kernel takes. It returns 0 until the kernel has taken everything, and then the
// length of all the parts. While it returns 0, later calls go on with the same data and ignore their argument.
func (p *protected) write(parts [][]byte) (int, error) {
	if p.encoded == 0 {
		if err := p.encode(parts); err != nil {
			return 0, err
		}
	}
	box := p.wire.outbox
	taken, err := p.wire.pipe.transfer(outward, box.unsent.Bytes())
	box.unsent.Next(taken)
	if box.unsent.Len() > 0 {
		return 0, err
	}
	box.unsent.Reset()
	outboxes.Put(box)
	written := p.encoded
	p.wire.outbox, p.encoded = nil, 0
	return written, nil
}

func (p *protected) encode(parts [][]byte) error {
	box := outboxes.Get().(*outbox)
	p.wire.outbox = box
	box.plain.Reset(p.conn)
	defer box.plain.Reset(nil) // the pool must not keep the connection alive
	for _, part := range parts {
		if _, err := box.plain.Write(part); err != nil {
			return errors.WithStack(err)
		}
		p.encoded += len(part)
	}
	return errors.WithStack(box.plain.Flush())
}

// wire is what the handshake's layers read and write: the socket during the handshake, and a pipe after it.
type wire struct {
	net.Conn
	pipe   *pipe   // nil during the handshake
	outbox *outbox // nil unless a write is under way
}

// NetConn lets package handshake find the listener that accepted the connection.
func (w *wire) NetConn() net.Conn { return w.Conn }

func (w *wire) Read(b []byte) (int, error) {
	if w.pipe == nil {
		return w.Conn.Read(b)
	}
	n, err := w.pipe.transfer(inward, b)
	if n == 0 && err == nil {
		err = errWouldWait
	}
	return n, err
}

func (w *wire) Write(b []byte) (int, error) {
	switch {
	case w.pipe == nil:
		return w.Conn.Write(b)
	case w.outbox == nil: // TLS wants to report a record that it could not read
		return 0, errors.New("this connection carries no answers")
	default:
		return w.outbox.unsent.Write(b)
	}
}

// AvailableBuffer lets a record be built in the place from which it will be sent.
func (w *wire) AvailableBuffer() []byte {
	if w.outbox == nil {
		return nil
	}
	return w.outbox.unsent.AvailableBuffer()
}
