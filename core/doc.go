// Package core is goccl's Go API: collective communication between the ranks of a job, on host and CUDA memory.
//
// One rank makes a [UniqueID] and passes it to the others by any means. Each then calls [Init], and runs a [Call] with [Comm.Do], which
// blocks, or [Comm.Start], which does not. Every rank must make the same collective calls in the same order. Ranks that do not get an
// error that shows both calls.
//
// # Reading the source
//
// This package checks arguments and wires together the packages under internal/, which do the work. connect.go builds a [Comm] from
// those parts. To follow a call, start at Comm.Do in run.go: check.go turns it into a checked call, and group.go hands that to an
// executor. docs/internals/architecture.md has the map.
package core
