// Package control forms communicators, and tells their ranks of each other's failures and departures. It carries no tensor data.
// docs/internals/control-plane.md describes the protocol.
//
// A process has one node: a gRPC server, and a link to each other process that it needs (node.go, peer.go, link.go). All of the
// process's communicators share it, and its one lock guards the state of this package.
//
// Ranks first find each other at a [Rendezvous]. One process hosts it, collects a claim from each rank (rendezvous.go, roster.go),
// and sends all of them the table of members. Each rank then has a [Group], through which it can do three things:
//
//   - Hear of events: a rank has failed the communicator, left it, exited or stopped answering. Events are flooded over a few links
//     for each rank (overlay.go, group_links.go).
//   - Ask another rank a question.
//   - Hold another rendezvous with some of the same ranks, to make a subgroup or to all-gather short notes (subrendezvous.go).
//
// Processes that cannot be dialed call back, or meet at a relay (indirect.go).
//
// `goccl serve` is a node with no rank, which hosts the rendezvous of any job that knows its token (server.go, reserve.go).
//
// Start reading at Rendezvous.Join in join.go, and then group.go.
package control
