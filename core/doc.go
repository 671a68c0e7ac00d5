// Package core is goccl's Go API: collective communication between the ranks of a job, on host and CUDA memory.
//
// One rank makes a [UniqueID] and passes it to the others by any means. Each then calls [Init], and runs a [Call] with
// [Comm.Do], which blocks, or [Comm.Start], which does not. Every rank must make the same collective calls in the same
// order; ranks that do not get an error that shows both calls.
package core
