// Package sched is the executor of collectives for ranks that do not all share one GPU. Every rank launches one kernel a call
// (kernels/channel.h), which runs one of package plan's schedules over the connections of package conn.
//
//   - Start (start.go). At their first collective, the ranks tell each other of their GPUs, paths and settings. From that they all
//     work out the same terms (terms.go): channels, tile sizes, and the order of their rings.
//   - Choice (cost.go). The cost model picks a schedule and a protocol for a call.
//   - Program (program.go, encode.go). A schedule's first use turns it into a program for the kernel, and makes its connections.
//   - Launch (op.go, launch.go, argument.go). A large call on one host also offers its buffers, and runs on them in place if every
//     rank does (inplace.go).
//   - Status (status.go). The kernel reports to the host, and is stopped by it, through pinned memory.
//
// Once its connections exist, a call waits for no other rank on the host. Its kernel does, so for the deadlock rule of package device it
// counts as a join. Every tile bears a stamp of its call, so ranks that disagree take nothing from each other.
//
// Start reading at op.go.
package sched
