// Package host is the executor for calls on host memory. It runs the schedules of package plan, and sends, receives and puts,
// over the links of package transport.
//
// # What it owns
//
// An [Engine] serves every communicator of one endpoint. It owns one lock, which guards all the state in this package, and one
// background goroutine. A [Comm] is one rank's calls in one communicator, and implements exec.Executor. A [Task] is one call.
// A port is the engine's end of a link, and a channel is one Comm's traffic with one rank over a port. The links belong to the
// caller.
//
// No thread is set aside to move data. A thread that waits for a call becomes a driver: it runs the engine's loop, and so
// advances every call of the endpoint. The background goroutine drives only while calls are unfinished and nobody waits.
//
// # One all-reduce
//
// A call comes in by one of three ways:
//
//   - A blocking call that is alone comes to [Comm.Run] in fastpath.go, which allocates nothing.
//   - A blocking group comes to [Comm.Post] in executor.go. Its Finish then calls [Run] in driver.go.
//   - An asynchronous call comes to Post too. Its Launch calls [Start], and a later Wait calls [Wait].
//
// Comm.Run first tries the fast path, which is for a call of up to 8 KiB whose ranks all share memory. runCollectiveFast runs the
// schedule's steps one after another, and takes each frame straight from its link. If every frame comes within a short spin,
// the call is done and has touched no queue. Otherwise it is submitted, and the engine goes on from the step that had to wait.
//
// In the engine, the call goes through these functions:
//
//  1. Comm.submit (comm.go) queues the task. A communicator runs its collectives in order.
//  2. Engine.drive (driver.go) calls iterate until the task is done. Each iteration makes one Engine.pass (engine.go) over the
//     active communicators. While nothing moves, the driver spins, then yields its core, and then sleeps on the endpoint's
//     doorbell.
//  3. When the task's turn comes, runner.begin (collective.go) asks the planner for a schedule, and cuts the buffers into tiles.
//     A tile fits one frame, so memory does not grow with the size of the call.
//  4. runner.advanceLane runs the schedule's steps on one tile after another. Between hosts, several lanes each work on a tile.
//  5. runner.perform (step.go) runs one step. It checks that the tiles from its peers have arrived, and reserves a slot on each link
//     that it sends on. It then copies or reduces straight from the incoming slots into the outgoing ones, and sends those. The sum itself
//     is in reduceTile, which calls reduce.Job.Run. A tile in shared memory is sent as a reference instead (reference.go).
//  6. After the last tile, Comm.finish (comm.go) marks the task as done and wakes its waiters.
//
// On the receiving side, Engine.poll takes a frame from a link, and channel.accept (channel.go) queues it for its lane. Every
// frame carries its call's signature (frame.go), so ranks that made different calls get an error (mismatch.go).
//
// # The other files
//
//   - message.go and match.go: sends and receives, and matching them by tag.
//   - reference.go: reading and writing the buffers of the same host's ranks directly, where they are in shared memory.
//   - slotwriter.go: choosing the kind of store for data that flows one way.
//   - overlap.go and ready.go: saving round trips on a long link, for collectives and for messages.
//   - quantized.go: reductions that send 8 or 4 bits a value.
//   - reducer.go: the channel to reducing servers.
//   - onesided.go: windows, puts and signals.
//   - raw.go: frames that another package sends on the same links, as the GPUs' proxy does.
//   - program.go: a schedule, prepared for running.
//   - park.go and follow.go: keeping calls cheap among thousands of waiting communicators or threads.
//   - status.go, stragglers.go and tracing.go: what the monitor, goccl status and traces see.
//   - suspend.go: what a suspended communicator hands to the one that resumes it.
package host
