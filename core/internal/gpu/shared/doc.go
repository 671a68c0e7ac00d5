// Package shared runs calls on CUDA memory: as follows for ranks that share one GPU, over peer memory for ranks that have
// one each (peers.go), and through the host for the rest (relay.go, rail.go).
//
// Processes take turns on a GPU, so no kernel here waits unless its call has failed. Streams wait instead, on flags in pinned host memory.
// A call goes through these stages:
//
//   - Post (post.go). The rank describes its buffers on the board, the memory that all ranks share (board.go), and has
//     its stream raise its ready flag.
//   - Match (match.go). The last rank to post has seen every address and signature, and becomes the call's leader.
//   - Launch (plan.go, launch.go). The leader's stream waits for the ready flags, runs one kernel over everyone's
//     buffers, and raises the done flags. It keeps only registered memory mapped (registry.go). Other memory goes through
//     its rank's bounce buffer (bounce.go), is mapped for the call (transient.go), or goes through the leader's pool (stage.go).
//   - Join (ticket.go). Each rank's stream waits for its done flag. If a failure ended that wait, the stream is held (guard.go).
//
// The driver may put all of a process's streams in one queue, where a wait holds up everything behind it. One rule
// keeps that from deadlocking: only a join may wait for something that is not enqueued yet, and only while this
// process has nothing left to enqueue. (The launch of a single call that is about to be joined counts as its join.)
// Work that would break the rule stays pending, and hosts advance it step by step (progress.go).
package shared
