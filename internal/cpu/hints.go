package cpu

import "unsafe"

// Pause tells the core that this is a spin.
func Pause()

// Prefetch asks for the cache lines of n > 0 bytes, for writing.
//
//go:noescape
func Prefetch(addr unsafe.Pointer, n int)
