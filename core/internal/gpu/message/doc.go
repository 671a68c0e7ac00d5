// Package message is the executor of sends and receives between ranks that do not all share one GPU. Its kernel (kernels/messages.h)
// moves them over the connections of package conn.
//
// A message is first posted: its stream says that the buffer is ready. Later it is joined: a launch waits until it is over. A blocking
// group usually does both in one launch, for all of its messages (group.go, launch.go).
//
// A message that has been started and not joined must still move, and no kernel may wait for it, since that could hold up every stream
// of the process. So each launch that does wait, for any communicator, also moves those messages. While there is none, a goroutine
// launches short kernels for them (started.go). The launches of graphs find them in a table (table.go).
//
// A message's progress lies in GPU memory, and the kernels report it in pinned memory (message.go). status.go reads that for the
// monitor. tags.go keeps the messages with one tag in order.
//
// Start reading at group.go.
package message
