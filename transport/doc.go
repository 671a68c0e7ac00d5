// Package transport defines the link: a bounded, ordered queue of frames between two endpoints, polled without blocking. A
// link knows nothing of collectives. This package holds the interfaces, and a pool of buffers for links that have no memory of
// their own.
//
// To send, reserve a [Slot] on a [Link], fill it, and send it. To receive, poll for a [Frame], read its payload in place, and
// release its slot. A user that has nothing to do sleeps on its endpoint's [Doorbell], which all the endpoint's links ring.
//
// Start reading at transport.go. network.go adds what a link between hosts needs. There are three kinds of link: shm for
// processes on one host, and tcp and fabric between hosts. Each passes the suite in linktest.
package transport
