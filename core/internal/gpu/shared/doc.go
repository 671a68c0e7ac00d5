// Package shared is the executor for ranks that all share one GPU.
//
// Processes take turns on a GPU, so no kernel here waits unless its call has failed. Streams wait instead, on flags in pinned host
// memory. A call goes through these stages, all of them inside the Launch and Finish of group.go:
//
//   - Publish (publish.go). The rank describes its buffers in a slot of the control block, the memory that all ranks share (control.go),
//     and has its stream raise the slot's ready flag.
//   - Match (match.go). The last rank to publish has seen every address and signature, and becomes the call's leader. The slots that
//     make up the call are its members.
//   - Launch (plan.go, launch.go). The leader's stream waits for the ready flags, runs one kernel over everyone's buffers, and
//     raises the done flags. It keeps only registered memory mapped. Other memory goes through its rank's bounce buffer
//     (bounce.go), is mapped for the call (transient.go), or goes through the leader's staging pool (stage.go).
//   - Join (join.go). Each rank's stream waits for its done flag. If a failure ended that wait, the stream is held (package hold).
//
// The driver may put all of a process's streams in one queue, where a wait holds up everything behind it. One rule
// keeps that from deadlocking: only a join may wait for something that is not enqueued yet, and only while this
// process has nothing left to enqueue. (The launch of a single call that is about to be joined counts as its join.)
// Work that would break the rule stays pending, and hosts advance it step by step (engine.go).
//
// A Comm owns its rank's slots. The engine of each GPU owns the pending calls, the bounce buffers and the pools. Where a comment
// speaks of both locks, it means the device's lock and the communicator's Mu.
//
// Start reading at group.go.
package shared
