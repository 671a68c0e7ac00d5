// Package codec compresses tensors without loss. It need not be told their type.
//
// The high bytes of a float have its sign and exponent, which take few values, and its low bytes are close to random. So the input is cut
// into words of eight bytes, and byte i of every word goes to plane i. Whatever the elements' size and alignment, a plane then holds
// bytes of one significance. Each plane is coded in the way that suits it. Before that, blocks of zeros are left out.
//
//	encoding = length, plane(which blocks have a byte that is not zero), 8 × plane(bytes of those blocks), the bytes after the last block
//	plane    = stored, bytes
//	         | repeated, byte
//	         | huffman, length, table and codes
//	         | sparse, plane(which bytes are not zero), plane(those bytes)
//
// A length is a uvarint, a block has 64 bytes, and "which" is a bitmap whose lowest bit comes first. A plane's size follows from what
// comes before it, and an empty plane takes no byte. An encoding lives only on a connection, so it has no version of its own.
//
// [Encode] and [Decode] are pure functions. A [Policy] decides when a link should use them. Start reading at codec.go.
package codec
