package handshake

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"math/big"
	"net"

	"github.com/pkg/errors"
)

// DialRemote runs the dialer's side of a connection between hosts. It returns conn itself, or a *tls.Conn over it if
// either end asks to encrypt.
func DialRemote(conn net.Conn, secret Secret, encrypt Encryption) (net.Conn, error) {
	withTLS, err := dial(conn, secret, encrypt.covers(conn))
	if err != nil || !withTLS {
		return conn, err
	}
	return startTLS(conn, secret, tls.Client)
}

// AcceptRemote runs the listener's side of DialRemote.
func (k *Keyring) AcceptRemote(conn net.Conn, encrypt Encryption) (net.Conn, Name, error) {
	secret, withTLS, err := k.accept(conn, encrypt.covers(conn))
	if err == nil && withTLS {
		conn, err = startTLS(conn, secret, tls.Server)
	}
	if err != nil {
		return conn, Name{}, err
	}
	return conn, secret.Name(), nil
}

// startTLS has both ends sign with one key, which only the secret's holders can work out. The certificate is just that
// key's envelope.
func startTLS(conn net.Conn, secret Secret, side func(net.Conn, *tls.Config) *tls.Conn) (net.Conn, error) {
	seed := secret.Derive("tls", nil)
	key := ed25519.NewKeyFromSeed(seed[:])
	public := ed25519.PublicKey(key[ed25519.SeedSize:])
	envelope := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, envelope, envelope, public, key)
	if err != nil {
		return conn, errors.Wrap(err, "making a certificate")
	}
	secured := side(conn, &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:   tls.RequireAnyClientCert, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
		InsecureSkipVerify: true, // there is no chain to verify; the key is checked below
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) == 0 || !public.Equal(state.PeerCertificates[0].PublicKey) {
				return ErrRefused
			}
			return nil
		},
	})
	return secured, errors.Wrap(secured.Handshake(), "starting TLS")
}
