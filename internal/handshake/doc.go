// Package handshake lets the two ends of a connection prove that they know a job's secret, without sending it.
//
//	dialer:   magic, the secret's name, a nonce
//	listener: a nonce, its proof
//	dialer:   its proof
//
// A proof is an HMAC of the sender's role and both nonces. The last byte of the dialer's nonce says whether it wants
// checksums and TLS. The listener adds its own wishes, and its nonce ends with the result. The caller sets the
// connection's deadline.
//
// A [Keyring] holds the secrets that a listener accepts, and a [Listener] bounds the connections that have yet to prove one. The
// package keeps no other state but a pool of buffers. Start reading at handshake.go. encryption.go decides which connections
// get the layers in checksum.go and tls.go, and user.go checks who is at the other end of a Unix socket.
package handshake
