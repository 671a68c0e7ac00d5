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

// tlsSide is tls.Client or tls.Server.
type tlsSide func(net.Conn, *tls.Config) *tls.Conn

// startTLS has both ends sign with one key, which only the secret's holders can work out. The certificate only carries that
// key.
func startTLS(conn net.Conn, secret Secret, side tlsSide) (net.Conn, error) {
	seed := secret.Derive("tls", nil)
	key := ed25519.NewKeyFromSeed(seed[:])
	public := ed25519.PublicKey(key[ed25519.SeedSize:])
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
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
