// Package cuda is the part of NVIDIA's driver that goccl uses. The driver is loaded at run time (shim.c), so building needs no CUDA
// toolkit, and running needs no driver unless a call has CUDA memory.
//
// The rest of goccl sees only the interfaces [Driver] and [Context], for which package cudatest has a double. This package owns the
// loaded driver, and the virtual memory that it has allocated or exported to other processes (virtual.go). It decides nothing about
// calls.
//
// Start reading at cuda.go.
package cuda
