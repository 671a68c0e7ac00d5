// Package monitor looks after a rank's waiting calls, outside the data path. It makes sure that every wait ends or is explained.
//
// Each communicator has a [Monitor]. Its watchdog goroutine runs only while calls wait, and looks at each of them in rounds
// (watchdog.go). For one call, a round asks these questions:
//
//   - Has a rank that it needs gone, or has the link to one failed? Then it fails (lost_peer.go).
//   - Did that rank make a different call? Then it fails (mismatch.go, other_memory.go).
//   - Has it waited for long? Then a report says for whom, and what they are doing (stall.go, wait_graph.go). If it has a timeout, that
//     report is its error.
//   - Is it in a cycle of calls that wait for each other? Then they all fail, after a while (cycle.go, callers.go).
//
// A Monitor also answers the same questions from other ranks (answer.go), serves `goccl status` (status.go), writes dumps (dump.go),
// compares clocks for traces (clock.go), and checks the last calls before a communicator is destroyed (drain.go).
//
// It knows calls only through exec.Inspector, and other ranks only through a member.View. Start reading at watchdog.go.
package monitor
