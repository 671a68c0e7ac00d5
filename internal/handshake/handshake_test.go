package handshake

import (
	"bytes"
	"errors"
	"io"
	"net"
	"testing"
)

// meet runs both sides, and returns everything that the dialer sent.
func meet(keys *Keyring, secret Secret) (sent []byte, dialErr, acceptErr error) {
	dialer, listener := net.Pipe()
	done := make(chan error)
	go func() { done <- Dial(dialer, secret) }()
	var record bytes.Buffer
	_, acceptErr = keys.Accept(stream{io.TeeReader(listener, &record), listener})
	_ = listener.Close()
	return record.Bytes(), <-done, acceptErr
}

type stream struct {
	io.Reader
	io.Writer
}

func TestOnlyAnAddedSecretPasses(t *testing.T) {
	var keys Keyring
	secret := Secret([]byte("thirty-two bytes that are secret"))
	removeFirst, removeSecond := keys.Add(secret), keys.Add(secret)
	removeFirst()
	removeFirst()
	sent, dialErr, acceptErr := meet(&keys, secret)
	if dialErr != nil || acceptErr != nil || bytes.Contains(sent, secret[:8]) {
		t.Fatal(dialErr, acceptErr, sent)
	}
	if _, err := keys.Accept(stream{bytes.NewReader(sent), io.Discard}); !errors.Is(err, ErrRefused) {
		t.Errorf("a replay gave %v", err)
	}
	if err := Dial(stream{bytes.NewReader(make([]byte, 100)), io.Discard}, secret); !errors.Is(err, ErrRefused) {
		t.Errorf("a listener without the secret gave %v", err)
	}
	removeSecond()
	if _, dialErr, acceptErr = meet(&keys, secret); !errors.Is(dialErr, ErrRefused) || !errors.Is(acceptErr, ErrRefused) {
		t.Errorf("a removed secret gave %v and %v", dialErr, acceptErr)
	}
}
