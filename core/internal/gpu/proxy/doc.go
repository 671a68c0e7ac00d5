// Package proxy carries connections between GPUs that share no memory. It makes no CUDA call.
//
// Each end of such a connection has a whole ring in its own process's pinned memory, and its kernel uses that as if the peer's kernel
// were on the other side. The proxy keeps the two rings alike. It sends each slot that the sender's kernel has filled, and puts it in
// the same slot at the receiver (send.go, receive.go). It sends back the receiver's credit: the slots that its kernel has emptied, and
// the tags of the receives that wait (credit.go). So a frame always has a slot to go to, and never holds up its link.
//
// The connections to reducing servers end here, and their tiles go to package collnet (reducer.go).
//
// A [Proxy] has no goroutine. Package conn calls [Proxy.Pass] while kernels may be waiting. Frames also arrive whenever another
// communicator's call reads the same link. The host engine's lock guards all state here.
//
// Start reading at proxy.go.
package proxy
