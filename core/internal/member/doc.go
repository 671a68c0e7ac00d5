// Package member is one rank's view of its communicator: who is in it, who has gone, and whether it has failed.
//
// A [View] sits on the control plane, and gives the rest of the communicator typed ways to use it. It owns:
//
//   - The first failure (failure.go). Setting it wakes every waiter and tells the other ranks, once.
//   - The departures, each with the final status that the rank left, if it left one (departures.go).
//   - Questions to other ranks, and their answers (ask.go, calls.go).
//   - The waits for other ranks that are not calls, such as the making of a subgroup (rendezvous.go).
//
// A process is usually in many communicators, with another rank in each. A [Participant] identifies it across them (lineage.go), so
// that a failure in one can be named as the first cause in the others (first_cause.go).
//
// Start reading at view.go and failure.go. Package membertest connects Views in memory, for tests.
package member
