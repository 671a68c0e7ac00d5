package handshake

import (
	"net"
	"net/netip"
)

// Encryption says which connections an end wants encrypted. The zero value is the safe default.
type Encryption uint8

// The choices.
const (
	EncryptRemote Encryption = iota // those that leave the machine
	EncryptAll                      // every TCP connection, on loopback too
	EncryptNone
)

func (e Encryption) covers(conn net.Conn) bool {
	if e == EncryptNone || conn.LocalAddr().Network() == "unix" {
		return false
	}
	return e == EncryptAll || !StaysOnMachine(conn)
}

// StaysOnMachine reports whether the kernel carries a TCP connection over its loopback interface. It does so for the
// machine's other addresses too, and both ends then have the same one.
func StaysOnMachine(conn net.Conn) bool {
	local, localErr := netip.ParseAddrPort(conn.LocalAddr().String())
	remote, remoteErr := netip.ParseAddrPort(conn.RemoteAddr().String())
	return localErr == nil && remoteErr == nil && (remote.Addr().IsLoopback() || remote.Addr() == local.Addr())
}
