// Package device is what all executors of calls on CUDA memory share. It runs no collective itself.
//
// It has three levels of state:
//
//   - A [Process] opens each GPU once, however many communicators use it (process.go).
//   - A [Device] is one GPU: its context, goccl's kernels and a side stream (device.go). A goroutine makes driver calls only inside
//     a [Session], which holds the device's lock and its context (session.go).
//   - A [Comm] is one rank of a communicator on that GPU (comm.go). It knows the CUDA graphs that have its calls (graph.go), its
//     pinned memory (pinned.go) and the other ranks' memory that it has mapped (exports.go, imports.go). It also holds the streams
//     of failed calls (guard.go), and ends the trace events of calls (tracker.go).
//
// Executors implement [Executor] (executor.go), and get their calls in a [Group] (group.go). mapping.go is the only code that maps
// and unmaps other ranks' GPU memory. mismatch.go compares the calls that two ranks have posted in the control block. A [Pool] hands
// out GPU memory that lasts as long as its communicator, such as that of connections (pool.go).
//
// # The deadlock rule
//
// The driver may put all of a process's streams in one queue, where a wait holds up everything behind it. One rule keeps that from
// deadlocking: only a join may wait for something that is not enqueued yet, and only while this process has nothing left to enqueue.
// A join is what makes a stream wait for a call, and a kernel that waits for other ranks counts as one. The rule spans communicators
// and executors, so its questions are here (engine.go).
//
// # Freeing
//
// Most of the driver's ways to free something wait for the whole GPU, and so for any stream that waits for another rank. Calls
// therefore free nothing. Each device has a goroutine that does, while no such wait exists (reclaimer.go).
//
// # Locks
//
// The order is the Process's, the Device's, the completion tracker's, and then Comm.Mu. Comm.Mu is never held across a driver call,
// so aborting a communicator and listing its calls never wait for the GPU.
//
// Start reading at executor.go, and then at group.go.
package device
