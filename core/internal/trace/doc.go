// Package trace records the events of calls, for three readers: the files that goccl trace merges, NCCL profiler plugins, and
// NVTX tools. Events nest as in NCCL: group, call, collective or message, channel, network operation, step.
//
// A [Recorder] takes one rank's events, and a [Span] is an event that has begun. A nil Recorder makes nil Spans, which make no
// children and have nothing to end. That is all that tracing costs while it is off. The package owns one file in each trace
// directory, and the plugins that it has loaded. The Recorders of a process share those.
//
// Start reading at trace.go.
//
//   - progress.go: the events of a call while the host engine runs it.
//   - file.go, plugin.go and nvtx.go: writing for each of the three readers.
//   - read.go, sort.go and align.go: reading files back, in order and on one clock.
package trace
