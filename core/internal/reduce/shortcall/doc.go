// Package shortcall calls a C function as if it were Go's own assembly, on the goroutine's stack. cgo tells the
// scheduler of every call, which takes longer than reducing a few hundred bytes.
//
// The function must return within microseconds, since the garbage collector waits for it. It must not block, call Go,
// or use more than 32 KiB of stack.
package shortcall
