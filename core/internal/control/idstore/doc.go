// Package idstore passes a unique id from rank 0 to the other ranks through a key-value store that strangers can read.
//
// A store can outlive a job that is restarted, or a group that is made again, so no fixed key can be trusted to hold a live id.
// Instead, each rank draws a new ticket from a counter, and posts a new public key under that ticket. Rank 0 answers each
// ticket with the id, encrypted to that key by HPKE (RFC 9180). The private key never leaves the rank's memory.
//
// Whoever can write to the store can draw a ticket too. GOCCL_TOKEN stops them, by making the id useless without the token.
//
// The package only sets, gets and adds, and gets only keys that exist. It waits by polling counters, so that a wait can be
// interrupted and needs no more of the store.
//
// Start reading at Fetch and Server.Serve.
package idstore
