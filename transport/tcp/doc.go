// Package tcp links endpoints over TCP.
//
// A [Network] owns one listening socket, one poller thread, and a link to each peer. The link's user reads and writes the
// sockets itself, without blocking. The poller only wakes it, finishes writes that found a socket full, and notices resets.
//
// Each direction of a link has a set of connections of its own, called streams, which are made when it first has a frame. The
// directions are kept apart because a socket that is closed with unread data resets its connection, and loses what it had yet
// to send. A socket that is only written to delivers everything, even after its process has ended.
//
// Between machines, a sender keeps each frame until the receiver has acknowledged it. After any failure, either end makes a new set of
// streams. The receiver then says how many frames it has, and the sender goes on from there.
//
// Start reading at send.go and receive.go, which are the data path.
//
//   - writer.go: the goroutine that writes large frames whose memory is only lent.
//   - compress.go: compressing frames while the link is slow.
//   - resume.go: acknowledgements, and changing from one set of streams to the next.
//   - paths.go: watching the streams for their speed, and for a cable that is lost.
//   - sharing.go: sharing frames between several cables.
//   - cables.go: which cables are worth using.
//   - network.go and link.go: the life of a network and of its links.
//   - dial.go and accept.go: the two sides of making a set of streams.
//   - streams.go: how many streams a set has.
//   - indirect.go: reaching a peer that cannot be dialed, by having it dial or through a relay.
//   - measure.go: a link's speed and round trip.
//   - pipe.go and poller.go: the system calls.
//   - protected.go: the checksums and TLS of package handshake, which lie under the frames of a connection that leaves the
//     machine.
package tcp
