package handshake

import (
	"crypto/tls"
	"net"
	"net/netip"
)

// Encryption says which connections an end wants encrypted. The zero value is the safe default.
type Encryption uint8

// The choices.
const (
	EncryptRemote Encryption = iota // those that leave the machine
	EncryptAll                      // every TCP connection, on loopback too
	EncryptNone                     // those that leave the machine still have checksums

	checksumAll // what EncryptNone means for a connection that is known to leave the machine
)

// ToAnotherMachine is for a connection whose socket may not show where it leads, as when a local port is forwarded to a relay.
func (e Encryption) ToAnotherMachine() Encryption {
	if e == EncryptNone {
		return checksumAll
	}
	return EncryptAll
}

// protection is a set of layers over a connection. A connection gets those that either end asks for.
type protection byte

const (
	withTLS protection = 1 << iota
	withChecksums
)

// protectionFor returns what this end asks for on conn.
func (e Encryption) protectionFor(conn net.Conn) protection {
	switch {
	case conn.LocalAddr().Network() == "unix", e != EncryptAll && e != checksumAll && StaysOnMachine(conn):
		return 0
	case e == EncryptNone, e == checksumAll:
		return withChecksums
	default:
		return withChecksums | withTLS
	}
}

// StaysOnMachine reports whether the kernel carries a TCP connection over its loopback interface. It does so for the
// machine's other addresses too, and both ends then have the same one.
func StaysOnMachine(conn net.Conn) bool {
	local, localErr := netip.ParseAddrPort(conn.LocalAddr().String())
	remote, remoteErr := netip.ParseAddrPort(conn.RemoteAddr().String())
	return localErr == nil && remoteErr == nil && (remote.Addr().IsLoopback() || remote.Addr() == local.Addr())
}

// DialRemote runs the dialer's side of a connection that may leave the machine. It returns conn itself if neither end
// asks for checksums or TLS. Otherwise a read of the result fails with ErrDamaged rather than give a changed byte.
func DialRemote(conn net.Conn, secret Secret, encrypt Encryption) (net.Conn, error) {
	agreed, err := dial(conn, secret, encrypt.protectionFor(conn))
	if err != nil {
		return conn, err
	}
	return agreed.apply(conn, secret, tls.Client)
}

// AcceptRemote runs the listener's side of DialRemote.
func (k *Keyring) AcceptRemote(conn net.Conn, encrypt Encryption) (net.Conn, Name, error) {
	secret, agreed, err := k.accept(conn, encrypt.protectionFor(conn))
	if err == nil {
		conn, err = agreed.apply(conn, secret, tls.Server)
	}
	if err != nil {
		return conn, Name{}, err
	}
	return conn, secret.Name(), nil
}

func (p protection) apply(conn net.Conn, secret Secret, side tlsSide) (net.Conn, error) {
	if p&withChecksums != 0 {
		conn = &checksummed{Conn: conn}
	}
	if p&withTLS != 0 {
		return startTLS(conn, secret, side)
	}
	return conn, nil
}
