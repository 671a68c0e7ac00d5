// Package handshake lets the two ends of a connection prove that they know a job's secret, without sending it.
//
//	dialer:   magic, the secret's name, a nonce
//	listener: a nonce, its proof
//	dialer:   its proof
//
// A proof is an HMAC of the sender's role and both nonces. The caller sets the connection's deadline.
package handshake

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"io"
	"slices"
	"sync"

	"github.com/pkg/errors"
)

const (
	magic     = "goccl/1\n"
	nonceSize = 16
	hashSize  = sha256.Size
)

// ErrRefused means that the other end does not know the secret, or is not goccl.
var ErrRefused = errors.New("the other end does not know this job's secret")

// Secret is shared by the ranks of one communicator.
type Secret [32]byte

// Name identifies a Secret and reveals nothing of it.
type Name [hashSize]byte

// Name returns s's name.
func (s Secret) Name() Name { return Name(s.sign("name", nil)) }

func (s Secret) sign(role string, nonces []byte) []byte {
	mac := hmac.New(sha256.New, s[:])
	mac.Write([]byte(role))
	mac.Write(nonces)
	return mac.Sum(nil)
}

func nonce() []byte {
	b := make([]byte, nonceSize)
	_, _ = rand.Read(b) // documented never to fail
	return b
}

// Dial runs the dialer's side.
func Dial(conn io.ReadWriter, secret Secret) error {
	name, ours := secret.Name(), nonce()
	if _, err := conn.Write(slices.Concat([]byte(magic), name[:], ours)); err != nil {
		return errors.Wrap(err, "sending a greeting")
	}
	var answer [nonceSize + hashSize]byte
	if _, err := io.ReadFull(conn, answer[:]); errors.Is(err, io.EOF) {
		return ErrRefused
	} else if err != nil {
		return errors.Wrap(err, "reading the listener's proof")
	}
	nonces := slices.Concat(ours, answer[:nonceSize])
	if !hmac.Equal(answer[nonceSize:], secret.sign("listener", nonces)) {
		return ErrRefused
	}
	_, err := conn.Write(secret.sign("dialer", nonces))
	return errors.Wrap(err, "sending a proof")
}

// Keyring holds the secrets that a listener accepts. The zero value accepts none.
type Keyring struct {
	mu      sync.Mutex
	secrets map[Name]*entry
}

type entry struct {
	secret Secret
	users  int
}

// Add accepts secret until remove is called. Several users may add the same one.
func (k *Keyring) Add(secret Secret) (remove func()) {
	name := secret.Name()
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.secrets == nil {
		k.secrets = map[Name]*entry{}
	}
	if k.secrets[name] == nil {
		k.secrets[name] = &entry{secret: secret}
	}
	e := k.secrets[name]
	e.users++
	return sync.OnceFunc(func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		if e.users--; e.users == 0 {
			delete(k.secrets, name)
		}
	})
}

// Accept runs the listener's side, and returns the name of the secret that the dialer proved.
func (k *Keyring) Accept(conn io.ReadWriter) (Name, error) {
	var hello [len(magic) + hashSize + nonceSize]byte
	if _, err := io.ReadFull(conn, hello[:len(magic)]); err != nil {
		return Name{}, errors.Wrap(err, "reading a greeting")
	}
	if string(hello[:len(magic)]) != magic {
		return Name{}, ErrRefused
	}
	if _, err := io.ReadFull(conn, hello[len(magic):]); err != nil {
		return Name{}, errors.Wrap(err, "reading a greeting")
	}
	name, theirs := Name(hello[len(magic):]), hello[len(magic)+hashSize:]
	k.mu.Lock()
	e := k.secrets[name]
	k.mu.Unlock()
	if e == nil {
		return Name{}, ErrRefused
	}
	ours := nonce()
	nonces := slices.Concat(theirs, ours)
	if _, err := conn.Write(slices.Concat(ours, e.secret.sign("listener", nonces))); err != nil {
		return Name{}, errors.Wrap(err, "sending a proof")
	}
	var proof [hashSize]byte
	if _, err := io.ReadFull(conn, proof[:]); err != nil {
		return Name{}, errors.Wrap(err, "reading the dialer's proof")
	}
	if !hmac.Equal(proof[:], e.secret.sign("dialer", nonces)) {
		return Name{}, ErrRefused
	}
	return name, nil
}
