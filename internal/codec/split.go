package codec

import "encoding/binary"

// splitBytes holds the planes. Each is a cache line longer than it need be, or all eight would compete for one set of the cache.
type splitBytes [planes][planeBytes + 64]byte

var le = binary.LittleEndian

// split gives each plane its eight bytes of a block, at the place of block number at. It does nothing for zeros, and returns false.
func (p *splitBytes) split(at int, block *[blockBytes]byte) bool {
	a, b, c, d := le.Uint64(block[0:]), le.Uint64(block[8:]), le.Uint64(block[16:]), le.Uint64(block[24:])
	e, f, g, h := le.Uint64(block[32:]), le.Uint64(block[40:]), le.Uint64(block[48:]), le.Uint64(block[56:])
	if a|b|c|d|e|f|g|h == 0 {
		return false
	}
	a, b, c, d, e, f, g, h = transpose(a, b, c, d, e, f, g, h)
	i := 8 * (uint(at) % maxBlocks) // The remainder changes nothing, but spares the checks of bounds.
	le.PutUint64(p[0][i:i+8], a)
	le.PutUint64(p[1][i:i+8], b)
	le.PutUint64(p[2][i:i+8], c)
	le.PutUint64(p[3][i:i+8], d)
	le.PutUint64(p[4][i:i+8], e)
	le.PutUint64(p[5][i:i+8], f)
	le.PutUint64(p[6][i:i+8], g)
	le.PutUint64(p[7][i:i+8], h)
	return true
}

// join undoes split.
func (p *splitBytes) join(at int, block *[blockBytes]byte) {
	i := 8 * (uint(at) % maxBlocks)
	a, b, c, d, e, f, g, h := transpose(
		le.Uint64(p[0][i:i+8]), le.Uint64(p[1][i:i+8]), le.Uint64(p[2][i:i+8]), le.Uint64(p[3][i:i+8]),
		le.Uint64(p[4][i:i+8]), le.Uint64(p[5][i:i+8]), le.Uint64(p[6][i:i+8]), le.Uint64(p[7][i:i+8]))
	le.PutUint64(block[0:], a)
	le.PutUint64(block[8:], b)
	le.PutUint64(block[16:], c)
	le.PutUint64(block[24:], d)
	le.PutUint64(block[32:], e)
	le.PutUint64(block[40:], f)
	le.PutUint64(block[48:], g)
	le.PutUint64(block[56:], h)
}

// transpose takes eight words as the rows of a square of bytes. It swaps the corners of squares of 8, then 4, then 2 bytes a side.
func transpose(a, b, c, d, e, f, g, h uint64) (_, _, _, _, _, _, _, _ uint64) {
	const halves, quarters, eighths = 0x00000000ffffffff, 0x0000ffff0000ffff, 0x00ff00ff00ff00ff
	a, e = swap(a, e, 32, halves)
	b, f = swap(b, f, 32, halves)
	c, g = swap(c, g, 32, halves)
	d, h = swap(d, h, 32, halves)
	a, c = swap(a, c, 16, quarters)
	b, d = swap(b, d, 16, quarters)
	e, g = swap(e, g, 16, quarters)
	f, h = swap(f, h, 16, quarters)
	a, b = swap(a, b, 8, eighths)
	c, d = swap(c, d, 8, eighths)
	e, f = swap(e, f, 8, eighths)
	g, h = swap(g, h, 8, eighths)
	return a, b, c, d, e, f, g, h
}

// swap exchanges the bits of y that are in mask with the bits of x that lie shift places higher.
func swap(x, y uint64, shift uint, mask uint64) (_, _ uint64) {
	differ := (x>>shift ^ y) & mask
	return x ^ differ<<shift, y ^ differ
}
