// Package sched is the executor of collectives for ranks of one host that have a GPU each. Every rank launches one kernel a call
// (kernels/peer.cu), which runs one of package plan's schedules. It stores into its peers' memory, and waits for their stores.
//
//   - Start (endpoint.go). The ranks agree on routes (route.go). Each allocates an arena, the GPU memory that holds the queues into
//     which its peers store. They map each other's arenas and test them (selftest.go). If any rank has a doubt, all give up.
//   - Post (post.go). A rank shows its call in the table, which is this package's part of the control block (table.go), and compares
//     it with those that are there. Of two ranks that disagree, at least one launches nothing.
//   - Launch (launch.go). The cost model (cost.go) picks a schedule (program.go) and a protocol. A large call also offers its
//     buffers (inplace.go), and runs on them in place if every rank does.
//   - Status (status.go). The kernel reports to the host, and is stopped by it, through pinned memory.
//
// A host never waits for another to make the same call. But the kernel does wait for ranks that may not have called yet, so for the
// deadlock rule of package device it counts as a join.
//
// A Comm (executor.go) ties a rank's endpoint to its device. Try (try.go) uses two endpoints alone, to test GPUs outside any job.
//
// Start reading at group.go.
package sched
