// Package relay is the executor of last resort. It copies a call on CUDA memory to pinned host memory in parts, has the host
// engine run each part over the communicator's links, and copies the results back (relay.go). It serves ranks on several hosts, and
// ranks that can use no other executor. Large collectives first share their data out among a host's GPUs (rail.go, chain.go).
//
// A Comm owns the pinned buffers and the rails' GPU memory. A Channel is the host.Comm on which the parts run.
//
// Start reading at executor.go, and then at transfer.go.
package relay
