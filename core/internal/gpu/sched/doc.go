// Package sched runs collectives for ranks of one host that have a GPU each. Every rank launches one kernel a call
// (kernels/peer.cu), which stores into its peers' memory and waits for theirs.
//
//   - Start (setup.go). The ranks agree on routes (route.go), map each other's arenas and test them (selftest.go). If any
//     rank has a doubt, all give this path up.
//   - Post (post.go). A rank shows its call on the table, the host memory that all share (table.go), and compares it with
//     those that are there. Of two ranks that disagree, at least one launches nothing.
//   - Launch (launch.go). The cost model (cost.go) picks one of package plan's schedules (program.go) and a protocol. A
//     large call also offers its buffers (place.go), and runs on them in place if every rank does.
//   - Watch (watch.go). The kernel reports to the host, and is stopped by it, through pinned memory.
//
// A host never waits for another to make the same call. Unless it says otherwise, a method needs the GPU's context, and
// serves one goroutine at a time.
package sched
