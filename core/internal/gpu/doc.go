// Package gpu runs calls on CUDA memory. It chooses each communicator's executors, and orders the calls of a group. Package core
// uses only this package, whose [Comm] is an exec.Executor that hands each call on.
//
// The packages below it are:
//
//	shared   the executor for ranks that share one GPU: stream waits, and one kernel for all ranks
//	sched    the executor for any other ranks' collectives: a kernel per rank that runs a schedule over connections
//	message  the executor for their sends and receives, over connections too
//	conn     the connections, which lie in a peer's GPU, in host memory that both ranks have pinned, or in front of a proxy
//	proxy    carries a connection's slots over a link; it makes no CUDA call
//	rounds   launches a kernel that waits for other ranks: it spins, or its stream or its host waits for it
//	rma      windows, one-sided calls, and the device communicators of users' kernels
//	quantized the kernels that encode and sum a reduction in 8 or 4 bits, between ordinary calls
//	device   what they all share: the GPU's context and lock, graphs, pinned and mapped memory, and the freeing of all that
//	hold     what becomes of a stream whose call has failed
//	kernels  the CUDA kernels and their arguments
//	poll     the one polling loop
//
// # One all-reduce
//
// Suppose that two processes share a GPU, and each makes a blocking all-reduce.
//
//  1. Package core calls [Comm.Post], which only adds the call to a group, and then the group's Launch (group.go).
//     That calls enqueue, for a blocking group through enqueueFused (fuse.go).
//  2. enqueue (enqueue.go) drives all the rest on the caller's thread. On a communicator's first call, it finds the rank's GPU, and the
//     ranks choose one of the candidates in executors.go (choose.go). Here that is package shared. A first collective waits on the
//     host for every rank's first call, unless all of them see one and the same GPU and no other.
//  3. enqueue takes the GPU's lock and context (device/session.go), and calls the executor's Post (shared/group.go). That checks the
//     buffers (device/memory.go).
//  4. The executor's Launch publishes the call in the control block, which is host memory that the ranks share, and has the stream
//     raise a ready flag there (shared/publish.go). The rank that comes last compares the calls, and leads (shared/match.go).
//  5. The leader must reach the other rank's buffers. It keeps registered memory mapped. Memory that is not registered, such as an
//     ordinary torch tensor, has been copied to its rank's bounce buffer in step 4 (shared/bounce.go). If it was too large for that,
//     the leader maps it for this call alone (shared/transient.go), or it goes through a staging pool (shared/stage.go).
//  6. The leader's stream waits for both ready flags, runs one kernel that reduces into both ranks' outputs, and raises their done
//     flags (shared/launch.go, kernels/kernels.cu).
//  7. The executor's Finish has the other rank's stream wait for its done flag, and copy the result out of its bounce buffer
//     (shared/join.go). The call then returns, usually before the GPU has run any of this.
//
// If the ranks do not all share one GPU, steps 4 to 7 are package sched's instead. Each rank picks a schedule, waits until that
// schedule's connections exist, and launches its own kernel (sched/op.go, kernels/channel.h). The kernels compare the ranks' calls, by
// a stamp on every tile. Sends and receives have a choice of their own, between packages shared and message.
//
// A Comm owns its executors and their connections (comm.go, connect.go). try.go runs the connections' self-test outside any job. Start
// reading at enqueue.go.
package gpu
