// Package mesh gives a rank a link to every other rank of its communicator.
//
// A process has one endpoint: its shared memory, its networks, and the host engine that drives their links (endpoint.go). All of the
// process's communicators share it, and share the link to each other process. A [Mesh] is one communicator's hold on those links.
//
// Connecting takes three steps:
//
//  1. [Open] acquires the endpoint, and admits the communicator's secret.
//  2. Every rank brings its [PeerInfo] to the rendezvous, and gets everyone's.
//  3. [Mesh.Connect] sorts the ranks into shared-memory domains (domain.go). It links the ranks of its own domain through shared memory,
//     and the rest through the first network that can serve them (network.go). Every rank decides from the same peer infos, so all
//     decide alike. Over TCP they then measure the links for the planner (measure.go).
//
// Start reading at connect.go.
package mesh
