// Package simulate runs the source of the GPU's kernels on the CPU, for tests with the driver's double (package cudatest). Its .h
// files are links to the real sources, and its .cpp files supply what CUDA would. Before a kernel runs, its Go wrapper checks that
// the process can reach the memory that its argument names.
//
// Start reading at simulate.go.
package simulate
