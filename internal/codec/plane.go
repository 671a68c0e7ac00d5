package codec

import (
	"encoding/binary"
	"math/bits"

	"github.com/klauspost/compress/huff0"
	"github.com/pkg/errors"
)

// The ways to code a plane.
const (
	stored byte = iota
	repeated
	huffman
	sparse // for one that is nearly all zeros, since a Huffman code takes a bit for each byte at least
)

// sparseDepth is how many sparse planes may lie inside each other.
const sparseDepth = 2

// survey looks at a few of a plane's bytes, which is much faster than trying to code it.
func survey(plane []byte) (looksRandom, mostlyZeros bool) {
	const samples = 384
	var counts [256]int32
	seen, equalPairs := 0, 0
	for i, step := 0, len(plane)/samples|1; i < len(plane); i += step {
		equalPairs += int(counts[plane[i]])
		counts[plane[i]]++
		seen++
	}
	// Of random bytes, one pair in 256 is equal. At one in 180, a code would still save under half a bit.
	return 180*equalPairs <= seen*(seen-1)/2 && seen > 1, 8*int(counts[0]) >= 7*seen
}

func (w *workspace) encodePlane(to, plane []byte, depth int) []byte {
	if len(plane) == 0 {
		return to
	}
	looksRandom, mostlyZeros := survey(plane)
	start := len(to)
	switch {
	case looksRandom:
	case mostlyZeros && depth < sparseDepth:
		to = w.encodeSparse(to, plane, depth)
	default:
		to = w.encodeHuffman(to, plane)
	}
	if size := len(to) - start; size > 0 && size <= len(plane) {
		return to
	}
	return append(append(to[:start], stored), plane...)
}

// encodeHuffman appends nothing if the code would save nothing.
func (w *workspace) encodeHuffman(to, plane []byte) []byte {
	w.encoder.Reuse = huff0.ReusePolicyNone
	codes, _, err := huff0.Compress4X(plane, &w.encoder)
	switch {
	case err == nil:
		return append(binary.AppendUvarint(append(to, huffman), uint64(len(codes))), codes...)
	case errors.Is(err, huff0.ErrUseRLE):
		return append(to, repeated, plane[0])
	default:
		return to
	}
}

func (w *workspace) encodeSparse(to, plane []byte, depth int) []byte {
	present, values := w.sparse[depth].present[:bitmapBytes(len(plane))], w.sparse[depth].values[:0]
	clear(present)
	for group := range present {
		bytes := plane[8*group : min(8*group+8, len(plane))]
		if len(bytes) == 8 && le.Uint64(bytes) == 0 {
			continue
		}
		for bit, b := range bytes {
			if b != 0 {
				present[group] |= 1 << bit
				values = append(values, b)
			}
		}
	}
	if len(values) == 0 {
		return append(to, repeated, 0)
	}
	return w.encodePlane(w.encodePlane(append(to, sparse), present, depth+1), values, depth+1)
}

// decodePlane fills a plane, and returns what follows its encoding.
func (w *workspace) decodePlane(plane, encoded []byte, depth int) (rest []byte, err error) {
	if len(plane) == 0 {
		return encoded, nil
	}
	if len(encoded) < 2 {
		return nil, ErrInvalid
	}
	switch way, rest := encoded[0], encoded[1:]; {
	case way == stored && len(rest) >= len(plane):
		return rest[copy(plane, rest):], nil
	case way == repeated:
		plane[0] = rest[0]
		for filled := 1; filled < len(plane); {
			filled += copy(plane[filled:], plane[:filled])
		}
		return rest[1:], nil
	case way == huffman:
		return w.decodeHuffman(plane, rest)
	case way == sparse && depth < sparseDepth:
		return w.decodeSparse(plane, rest, depth)
	default:
		return nil, ErrInvalid
	}
}

func (w *workspace) decodeHuffman(plane, encoded []byte) (rest []byte, err error) {
	n, rest, err := readLength(encoded, len(plane))
	if err != nil || n > len(rest) {
		return nil, ErrInvalid
	}
	table, codes, err := huff0.ReadTable(rest[:n], &w.decoder)
	if err != nil {
		return nil, ErrInvalid
	}
	if decoded, err := table.Decoder().Decompress4X(plane[:0:len(plane)], codes); err != nil || len(decoded) != len(plane) {
		return nil, ErrInvalid
	}
	return rest[n:], nil
}

func (w *workspace) decodeSparse(plane, encoded []byte, depth int) (rest []byte, err error) {
	present := w.sparse[depth].present[:bitmapBytes(len(plane))]
	if rest, err = w.decodePlane(present, encoded, depth+1); err != nil {
		return nil, err
	}
	values := w.sparse[depth].values[:countBits(present)]
	if rest, err = w.decodePlane(values, rest, depth+1); err != nil {
		return nil, err
	}
	clear(plane)
	for group, which := range present {
		for ; which != 0; which &= which - 1 {
			i := 8*group + bits.TrailingZeros8(which)
			if i >= len(plane) {
				return nil, ErrInvalid
			}
			plane[i], values = values[0], values[1:]
		}
	}
	return rest, nil
}
