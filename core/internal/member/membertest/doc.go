// Package membertest connects member.Views through a control plane in memory, for tests that need no sockets and no executors.
//
// A [Job] owns the Views of one communicator. It delivers events and questions at once, on the caller's goroutine, and can make a rank
// exit or cut some ranks off from the rest.
package membertest
