// Package footprint has only tests and benchmarks. They measure what goccl costs its host process: memory, descriptors,
// threads and CPU time, and how those grow with the number of groups and calls.
//
// The tests own the ranks' processes. They step them through stages over pipes, and measure them from outside, through
// /proc (job_test.go).
//
// Start at TestFootprint in footprint_test.go.
package footprint
