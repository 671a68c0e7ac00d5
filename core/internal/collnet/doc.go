// Package collnet sums all-reduces on other machines, the reducing servers. Each host then sends and receives a buffer once.
//
// The schedule (plan/collnet.go) has one more party than the communicator has ranks, which takes a tile from each member and gives all of
// them the sum. A member is the rank that speaks for a host. A [Client] is that party as one member sees it. It deals the tiles out to the
// servers, and hides their failures. So an executor never learns which server has summed a tile.
//
// Tiles are numbered within their lane, alike on all members. A member has at most Depth of a lane's tiles under way, which bounds the
// memory of both ends. It keeps those inputs, and the lane's last Depth results.
//
// A Client lives through epochs. Each begins with the members agreeing, over their own links, on which servers they can all reach and on
// which results each has. Those who are ahead give the others what they lack. Nobody can be more than Depth ahead, since a result needs
// every member's input. The tiles that remain go to the servers. Any failure of any server ends the epoch for all. If too few are left,
// the members take turns to sum the tiles themselves.
//
// Start reading at client.go, and then at session.go for the server's side.
//
//   - setup.go and measure.go: finding the servers and their speeds, as a communicator forms.
//   - shares.go and pace.go: which server gets which tile, and how fast.
//   - agree.go, serve.go and fallback.go: the start of an epoch, its work with servers, and its work with none.
//   - members.go: messages between members.
//   - server.go: admitting members, within a bound on memory.
//   - conn.go and frame.go: the protocol, and the sum of a tile.
package collnet
