// Package status is what ranks tell goccl status about themselves, and how that reaches the command.
//
// Each process that has a communicator owns one abstract Unix socket, on which it calls [Serve]. The command calls [Find] to
// ask every such process, and [Merge] to join the answers. Start reading at status.go, whose types are a stored format.
// socket.go has both ends of the socket, and stragglers.go works out which rank makes the others wait.
package status
