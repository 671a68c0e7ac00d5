// Package cudatest is a double of the CUDA driver, for several pretend processes on one pretend GPU. It keeps the
// driver's rules of order and nothing more: streams run in a seeded random order, waits hold up their queue, frees wait
// for the process, and captured work runs only when replayed. It says nothing about hardware.
//
// A [GPU] owns all memory, and runs all work on one goroutine. A [Process] is a cuda.Driver, and also plays the application.
// Start reading at gpu.go.
package cudatest
