// Package shm links processes on one host through shared memory.
//
// An [Endpoint] owns a page that all its peers map, a Unix socket on which it listens, and one link to each peer. The page has
// its doorbell, and a liveness mutex by which peers learn at once of its death. All the memory is memfds, so nothing is left
// behind after a kill. They are passed over a connection that is closed as soon as they have arrived.
//
// Start reading at link.go, which is the data path, and then at endpoint.go.
//
//   - reference.go: frames whose payload stays in the sender's own memory.
//   - exchange.go: passing the memory of a link, or a communicator's control block, to a peer.
//   - page.go and liveness.go: the doorbell, the liveness mutex, and the thread that holds it.
//   - memory.go: making and mapping the memory.
package shm
