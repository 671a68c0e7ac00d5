// Package tunnel carries TCP connections between two ranks in the control plane's questions. Those get wherever the ranks' own traffic
// does: past NAT, through a relay, and over a connection that has been reset. It is meant for small things, such as torch's store, since
// each chunk waits for its answer.
//
// A [Tunnel] is one rank's end. Start reading at tunnel.go.
package tunnel
