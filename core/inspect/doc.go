// Package inspect looks at machines and jobs from outside. It is what several of the goccl command's subcommands run. Each
// entry point writes a report, and keeps nothing.
//
//   - [Topology], in topology.go, is goccl topo. [Route], in routes.go, is goccl plan --topo.
//   - [Status], in status.go, is goccl status.
//   - [Trace], in trace.go, is goccl trace. summary.go makes its table, and timeline.go its file for Perfetto.
//   - [Doctor], in doctor.go, is goccl doctor. The other doctor files check the machine, its GPUs and the job.
package inspect
