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
	// Magic is how every connection begins.
	Magic = "goccl/1\n"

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

// Derive returns a secret for one purpose, from which s cannot be worked out.
func (s Secret) Derive(purpose string, detail []byte) Secret {
	return Secret(s.sign("derive "+purpose+"\x00", detail))
}

func (s Secret) sign(role string, nonces []byte) []byte {
	mac := hmac.New(sha256.New, s[:])
	mac.Write([]byte(role))
	mac.Write(nonces)
	return mac.Sum(nil)
}

func nonce(wanted protection) []byte {
	b := make([]byte, nonceSize)
	_, _ = rand.Read(b[:nonceSize-1]) // documented never to fail
	b[nonceSize-1] = byte(wanted)
	return b
}

func protectionIn(nonce []byte) protection { return protection(nonce[nonceSize-1]) }

// Dial runs the dialer's side of a connection that stays on this host.
func Dial(conn io.ReadWriter, secret Secret) error {
	_, err := dial(conn, secret, 0)
	return err
}

func dial(conn io.ReadWriter, secret Secret, wanted protection) (agreed protection, err error) {
	name, ours := secret.Name(), nonce(wanted)
	if _, err := conn.Write(slices.Concat([]byte(Magic), name[:], ours)); err != nil {
		return 0, errors.Wrap(err, "sending a greeting")
	}
	var answer [nonceSize + hashSize]byte
	_, err = io.ReadFull(conn, answer[:])
	if errors.Is(err, io.EOF) {
		return 0, ErrRefused
	}
	if err != nil {
		return 0, errors.Wrap(err, "reading the listener's proof")
	}
	nonces := slices.Concat(ours, answer[:nonceSize])
	if !hmac.Equal(answer[nonceSize:], secret.sign("listener", nonces)) {
		return 0, ErrRefused
	}
	agreed = protectionIn(answer[:nonceSize])
	if agreed&wanted != wanted {
		return 0, errors.New("the other end runs a release of goccl that cannot protect the connection")
	}
	_, err = conn.Write(secret.sign("dialer", nonces))
	return agreed, errors.Wrap(err, "sending a proof")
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
		e.users--
		if e.users == 0 {
			delete(k.secrets, name)
		}
	})
}

// Has reports whether the named secret is accepted.
func (k *Keyring) Has(name Name) bool {
	_, ok := k.Find(name)
	return ok
}

// Find returns the named secret, if it is accepted.
func (k *Keyring) Find(name Name) (Secret, bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if e := k.secrets[name]; e != nil {
		return e.secret, true
	}
	return Secret{}, false
}

// Accept runs the listener's side of Dial, and returns the name of the secret that the dialer proved.
func (k *Keyring) Accept(conn io.ReadWriter) (Name, error) {
	secret, _, err := k.accept(conn, 0)
	if err != nil {
		return Name{}, err
	}
	return secret.Name(), nil
}

func (k *Keyring) accept(conn io.ReadWriter, wanted protection) (_ Secret, agreed protection, err error) {
	var hello [len(Magic) + hashSize + nonceSize]byte
	if _, err := io.ReadFull(conn, hello[:len(Magic)]); err != nil {
		return Secret{}, 0, errors.Wrap(err, "reading a greeting")
	}
	if string(hello[:len(Magic)]) != Magic {
		return Secret{}, 0, ErrRefused
	}
	if _, err := io.ReadFull(conn, hello[len(Magic):]); err != nil {
		return Secret{}, 0, errors.Wrap(err, "reading a greeting")
	}
	secret, ok := k.Find(Name(hello[len(Magic):]))
	if !ok {
		return Secret{}, 0, ErrRefused
	}
	if v := unwrap(conn); v != nil {
		v.listener.promote(v)
	}
	theirs := hello[len(Magic)+hashSize:]
	agreed = wanted | protectionIn(theirs)
	ours := nonce(agreed)
	nonces := slices.Concat(theirs, ours)
	if _, err := conn.Write(slices.Concat(ours, secret.sign("listener", nonces))); err != nil {
		return Secret{}, 0, errors.Wrap(err, "sending a proof")
	}
	var proof [hashSize]byte
	if _, err := io.ReadFull(conn, proof[:]); err != nil {
		return Secret{}, 0, errors.Wrap(err, "reading the dialer's proof")
	}
	if !hmac.Equal(proof[:], secret.sign("dialer", nonces)) {
		return Secret{}, 0, ErrRefused
	}
	return secret, agreed, nil
}

// Extend appends a name to a link's list of secrets. It drops the names that are no longer accepted only when the list is
// full. Doing so every time would make each new communicator cost time for every existing one.
func (k *Keyring) Extend(names []Name, name Name) []Name {
	if len(names) == cap(names) {
		names = slices.DeleteFunc(names, func(old Name) bool { return !k.Has(old) })
		names = slices.Grow(names, len(names))
	}
	return append(names, name)
}
