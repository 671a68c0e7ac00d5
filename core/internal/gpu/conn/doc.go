// Package conn makes the connections over which the ranks' kernels pass data, each when a call first needs it.
//
// Where a connection lies is chosen for each pair of ranks:
//
//	Peer   in the receiver's GPU memory, if the two GPUs have access to each other and that passes a self-test
//	Host   in host memory that both processes have pinned, for any other ranks of one host
//	Proxy  in each process's own pinned memory, which package proxy keeps alike
//
// Ranks of one host set up by sending each other notes (notes.go). First they choose their path (pair.go, path.go, selftest.go), and then
// they make connections on it (connection.go). A rank answers notes in the background, so a peer needs it to have a GPU, but not to make
// any call. No step has a time limit, so the path never depends on timing. A connection through the proxy needs nothing of the peer.
//
// Kernels cannot wake a thread. So while calls are under way, a goroutine runs the proxy and listens for the bells that kernels ring
// (poller.go). It makes no CUDA call. needs.go tells the monitor which ranks a kernel still waits for.
//
// A [Set] owns all of that for one rank of a communicator. Packages sched and message share it. Start reading at set.go.
package conn
