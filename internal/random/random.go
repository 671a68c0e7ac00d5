package random

import (
	"crypto/rand"
	"encoding/binary"
)

// Uint64 returns a number from the kernel's generator.
func Uint64() uint64 {
	var bytes [8]byte
	_, _ = rand.Read(bytes[:]) // documented never to fail
	return binary.LittleEndian.Uint64(bytes[:])
}
