// Package tcp links endpoints over TCP.
//
// A [Network] owns one listening socket, one poller thread, and a link to each peer. The link's user reads and writes the
// sockets itself, without blocking. The poller only wakes it, and finishes writes that found a socket full.
//
// Each direction of a link has connections of its own, called streams, which its sender dials when it first has a frame. The
// directions are kept apart because a socket that is closed with unread data resets its connection, and loses what it had yet
// to send. A socket that is only written to delivers everything, even after its process has ended.
//
// Start reading at send.go and receive.go, which are the data path.
//
//   - writer.go: the goroutine that writes large frames whose memory is only lent.
//   - network.go and link.go: the life of a network and of its links.
//   - connect.go: dialing and accepting streams.
//   - pipe.go and poller.go: the system calls.
//   - protected.go: the checksums and TLS of package handshake, which lie under the frames of a connection that leaves the
//     machine.
package tcp
