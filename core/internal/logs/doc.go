// Package logs makes goccl's loggers. A logger's name is its subsystem, as NCCL_DEBUG_SUBSYS spells it: log.Named("INIT").
// Warnings and errors always reach standard error. Info needs NCCL_DEBUG=INFO, and Debug needs NCCL_DEBUG=TRACE.
//
// The package owns a duplicate of standard error and the files of NCCL_DEBUG_FILE, which stay open until the process ends.
// Start reading at [New], in logs.go. sink.go writes in a way that cannot kill the host process, even on a broken pipe.
package logs
