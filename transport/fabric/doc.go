// Package fabric links endpoints through libfabric's reliable, connectionless endpoints: InfiniBand, RoCE, EFA and others. The
// library is loaded at run time, so building needs no header of it.
//
// A [Network] owns one libfabric endpoint, one slab of registered memory, and a goroutine that makes progress while no link is
// polled. One lock guards all of it. Frames may complete in any order, so each has a number, and a window of credit bounds
// those that the receiver has not taken.
//
// Start reading at link.go, which queues and receives frames, and then at progress.go, which posts them and reads completions.
//
//   - network.go and provider.go: choosing a provider, and opening the endpoint.
//   - environment.go and universe.go: the settings that the library starts with.
//   - fin.go: what a peer is told before the endpoint closes.
//   - hello.go and integrity.go: which frames are accepted.
//   - memory.go, registration.go and frame.go: the slab, and the layout of a frame.
//   - roundtrip.go: the test of a link that is made before a job relies on it.
//   - shim.c and abi.h: the calls into libfabric, and the part of its ABI that they need. verbs.c asks an adapter its limit.
package fabric
