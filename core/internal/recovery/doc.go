// Package recovery lets a job go on when its ranks change: after a failure, a pause or a move to other hosts.
//
// A [Voter] is one rank's part in the survivors' agreements (agreement.go). They agree on who has failed, and on whether a smaller
// communicator has formed (shrink.go). After a network split, only one side may go on (quorum.go). [ShareID] serves a communicator
// that grows.
//
// A [Pause] brings a communicator to rest on every rank, so that it can give up its links with nothing lost (pause.go). A checkpoint
// does that for all of a process's communicators at once (checkpoint.go, election.go). [Restore] brings the ranks together again at
// their new addresses (restore.go).
//
// The package makes no communicator itself. Its caller passes in the functions that do. Start reading at shrink.go or pause.go.
package recovery
