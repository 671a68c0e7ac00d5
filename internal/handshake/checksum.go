package handshake

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"net"
	"sync"

	"github.com/pkg/errors"
)

// A connection that leaves the machine is cut into records, because TCP's own checksum misses some damage:
//
//	length, checksum, payload, checksum
//
// Each checksum is the CRC32C of all lengths and payloads so far, so it also finds a record that was lost or repeated.
// The length has its own, or a reader would wait for ever for the rest of a record that damage had made longer. TLS has
// that very weakness, which is why it runs over these records too.
const (
	wordSize       = 4
	recordHead     = 2 * wordSize
	recordOverhead = recordHead + wordSize
	maxPayload     = 32 << 10

	smallBuffer = 2 << 10   // what a connection keeps while it is idle
	largeBuffer = 160 << 10 // lets one system call bring several records
)

// ErrDamaged means that bytes changed between two hosts. The connection can no longer be read.
var ErrDamaged = errors.New("bytes were damaged on the way, as their checksum shows; check the cables, adapters and switches between the hosts")

var (
	castagnoli   = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })
	largeBuffers = sync.Pool{New: func() any { return new([largeBuffer]byte) }}
)

// Checksum extends a CRC32C over more bytes. That of no bytes is 0.
func Checksum(sum uint32, more []byte) uint32 { return crc32.Update(sum, castagnoli(), more) }

// bufferedWriter is a connection that collects what is written. As with bytes.Buffer, bytes that are built in its
// available buffer and then written need not be copied.
type bufferedWriter interface{ AvailableBuffer() []byte }

// checksummed is a connection of records. Read gives out no byte of a record until all of it has been checked, and may
// be called again after a timeout or another passing error of the connection below.
type checksummed struct {
	net.Conn

	writeMu  sync.Mutex
	writeSum uint32

	readMu    sync.Mutex
	readSum   uint32
	checked   []byte // what is left of the last record's payload
	unchecked []byte // what has arrived after that record; its capacity reaches to the end of its buffer
	small     [smallBuffer]byte
	large     *[largeBuffer]byte // replaces small while a record needs it
}

func (c *checksummed) Write(b []byte) (written int, err error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	for written < len(b) {
		payload := b[written:min(written+maxPayload, len(b))]
		if err := c.writeRecord(payload); err != nil {
			return written, err
		}
		written += len(payload)
	}
	return written, nil
}

func (c *checksummed) writeRecord(payload []byte) error {
	var record []byte
	if buffered, ok := c.Conn.(bufferedWriter); ok {
		record = buffered.AvailableBuffer()
	} else {
		record = make([]byte, 0, recordOverhead+len(payload))
	}
	record = binary.LittleEndian.AppendUint32(record, uint32(len(payload)))
	c.writeSum = Checksum(c.writeSum, record)
	record = binary.LittleEndian.AppendUint32(record, c.writeSum)
	record = append(record, payload...)
	c.writeSum = Checksum(c.writeSum, record[recordHead:])
	record = binary.LittleEndian.AppendUint32(record, c.writeSum)
	_, err := c.Conn.Write(record)
	return err
}

func (c *checksummed) Read(b []byte) (int, error) {
	c.readMu.Lock()
	defer c.readMu.Unlock()
	for len(c.checked) == 0 && len(b) > 0 {
		if err := c.readRecord(); err != nil {
			return 0, err
		}
	}
	n := copy(b, c.checked)
	c.checked = c.checked[n:]
	return n, nil
}

// readRecord moves the next record's payload to checked. If it fails it consumes nothing, so damage is found again.
func (c *checksummed) readRecord() error {
	if err := c.fill(recordHead); err != nil {
		return err
	}
	length := binary.LittleEndian.Uint32(c.unchecked)
	sum := Checksum(c.readSum, c.unchecked[:wordSize])
	if sum != binary.LittleEndian.Uint32(c.unchecked[wordSize:]) || length > maxPayload {
		return ErrDamaged
	}
	end := recordHead + int(length)
	if err := c.fill(end + wordSize); err != nil {
		return err
	}
	payload := c.unchecked[recordHead:end]
	sum = Checksum(sum, payload)
	if sum != binary.LittleEndian.Uint32(c.unchecked[end:]) {
		return ErrDamaged
	}
	c.readSum, c.checked, c.unchecked = sum, payload, c.unchecked[end+wordSize:]
	return nil
}

// fill reads until there are n unchecked bytes, and takes any more that have arrived.
func (c *checksummed) fill(n int) error {
	if len(c.unchecked) == 0 || cap(c.unchecked) < n {
		c.makeRoom(n)
	}
	for len(c.unchecked) < n {
		have := len(c.unchecked)
		got, err := c.Conn.Read(c.unchecked[have:cap(c.unchecked)])
		c.unchecked = c.unchecked[:have+got]
		if got > 0 || err == nil {
			continue
		}
		if have > 0 && errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF
		}
		return err
	}
	return nil
}

// makeRoom moves the unchecked bytes to the start of a buffer that holds n. It gives back the large buffer whenever
// that is empty, so that only busy connections have one.
func (c *checksummed) makeRoom(n int) {
	if len(c.unchecked) == 0 && c.large != nil {
		largeBuffers.Put(c.large)
		c.large, c.checked = nil, nil
	}
	if n > smallBuffer && c.large == nil {
		c.large = largeBuffers.Get().(*[largeBuffer]byte)
	}
	buffer := c.small[:0]
	if c.large != nil {
		buffer = c.large[:0]
	}
	c.unchecked = append(buffer, c.unchecked...)
}
