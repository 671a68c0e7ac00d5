// Command goccl runs programs on goccl, measures it, and inspects machines and jobs.
//
// This package owns the flags, the signal handling and the exit status. Most of the work is done elsewhere: by
// internal/bench for bench, core/planner for plan, core/server for serve, and core/inspect for doctor, status, topo and
// trace. The directory worker has the C program that bench starts as each rank.
//
// Start at rootCommand in main.go, which lists the subcommands.
package main
