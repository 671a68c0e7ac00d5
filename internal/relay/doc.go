// Package relay joins two processes that cannot dial each other, through a server that both can dial.
//
// Each brings the same [PairID] to the server, after proving the server's key. The server then copies bytes between the two
// connections, and ends one as the other has ended. The two processes run their own handshake and
// encryption over the result.
//
// [Server.Connect] is a process's side, and [Switch] is the server's.
package relay
