package codec

import (
	"encoding/binary"
	"math/bits"
	"sync"

	"github.com/klauspost/compress/huff0"
	"github.com/pkg/errors"
)

// MaxLen is the most bytes that one encoding holds.
const MaxLen = 128 << 10

// ErrInvalid is Decode's error for bytes that Encode cannot have made.
var ErrInvalid = errors.New("compressed data is not valid")

const (
	planes     = 8
	blockBytes = planes * 8
	maxBlocks  = MaxLen / blockBytes
	planeBytes = MaxLen / planes
)

// workspace is the memory of one call.
type workspace struct {
	planes   splitBytes
	occupied [maxBlocks / 8]byte
	sparse   [sparseDepth]struct {
		present [planeBytes / 8]byte
		values  [planeBytes]byte
	}
	encoder, decoder huff0.Scratch
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

// Encode appends the encoding of up to MaxLen bytes. It may be a few bytes longer than they are, and by 1/512 of them.
func Encode(to, data []byte) []byte {
	w := workspaces.Get().(*workspace)
	defer workspaces.Put(w)
	blocks := len(data) / blockBytes
	occupied := w.occupied[:bitmapBytes(blocks)]
	clear(occupied)
	kept := 0
	for block := range blocks {
		if w.planes.split(kept, (*[blockBytes]byte)(data[block*blockBytes:])) {
			occupied[block/8] |= 1 << (block % 8)
			kept++
		}
	}
	to = binary.AppendUvarint(to, uint64(len(data)))
	to = w.encodePlane(to, occupied, 0)
	for i := range w.planes {
		to = w.encodePlane(to, w.planes[i][:8*kept], 0)
	}
	return append(to, data[blocks*blockBytes:]...)
}

// DecodedLen returns how many bytes an encoding holds.
func DecodedLen(encoded []byte) (int, error) {
	n, _, err := readLength(encoded, MaxLen)
	return n, err
}

// Decode fills data, which must have the encoding's DecodedLen. After an error it holds anything.
func Decode(data, encoded []byte) error {
	n, rest, err := readLength(encoded, MaxLen)
	if err != nil || n != len(data) {
		return ErrInvalid
	}
	w := workspaces.Get().(*workspace)
	defer workspaces.Put(w)
	blocks := n / blockBytes
	occupied := w.occupied[:bitmapBytes(blocks)]
	if rest, err = w.decodePlane(occupied, rest, 0); err != nil {
		return err
	}
	for i, kept := 0, countBits(occupied); i < planes; i++ {
		if rest, err = w.decodePlane(w.planes[i][:8*kept], rest, 0); err != nil {
			return err
		}
	}
	if len(rest) != n%blockBytes {
		return ErrInvalid
	}
	copy(data[blocks*blockBytes:], rest)
	for block, next := 0, 0; block < blocks; block++ {
		if to := (*[blockBytes]byte)(data[block*blockBytes:]); occupied[block/8]>>(block%8)&1 == 0 {
			clear(to[:])
		} else {
			w.planes.join(next, to)
			next++
		}
	}
	return nil
}

func readLength(encoded []byte, most int) (n int, rest []byte, err error) {
	length, used := binary.Uvarint(encoded)
	if used <= 0 || length > uint64(most) {
		return 0, nil, ErrInvalid
	}
	return int(length), encoded[used:], nil
}

func bitmapBytes(items int) int { return (items + 7) / 8 }

func countBits(bitmap []byte) (n int) {
	for _, b := range bitmap {
		n += bits.OnesCount8(b)
	}
	return n
}
