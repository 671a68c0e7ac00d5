package handshake

import (
	"bytes"
	"crypto/tls"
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
	_, dialErr, acceptErr = meet(&keys, secret)
	if !errors.Is(dialErr, ErrRefused) || !errors.Is(acceptErr, ErrRefused) {
		t.Errorf("a removed secret gave %v and %v", dialErr, acceptErr)
	}
}

// No recording gets past either side, since each proof covers a fresh nonce.
func FuzzHandshake(f *testing.F) {
	var keys Keyring
	keys.Add(Secret{1})
	sent, _, _ := meet(&keys, Secret{1})
	f.Add(sent)
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, err := keys.Accept(stream{bytes.NewReader(data), io.Discard}); err == nil {
			t.Error("the listener was convinced")
		}
		if Dial(stream{bytes.NewReader(data), io.Discard}, Secret{1}) == nil {
			t.Error("the dialer was convinced")
		}
	})
}

// flipping changes one byte of what is written, as someone on the path could.
type flipping struct {
	net.Conn
	at int
}

func (f *flipping) Write(b []byte) (int, error) {
	b = bytes.Clone(b)
	if f.at >= 0 && f.at < len(b) {
		b[f.at] ^= 1
	}
	f.at -= len(b)
	return f.Conn.Write(b)
}

func TestTheWishForTLSCannotBeRemoved(t *testing.T) {
	var keys Keyring
	keys.Add(Secret{1})
	for at, wantTLS := range map[int]bool{-1: true, len(Magic) + hashSize + nonceSize - 1: false} {
		dialer, listener := net.Pipe()
		go func() {
			if conn, _, err := keys.AcceptRemote(listener, EncryptNone); err == nil {
				_, _ = io.WriteString(conn, "hello")
			}
			_ = listener.Close()
		}()
		conn, err := DialRemote(&flipping{dialer, at}, Secret{1}, EncryptAll)
		if _, secured := conn.(*tls.Conn); secured != wantTLS || (err == nil) != wantTLS {
			t.Errorf("with byte %d changed: TLS %t, error %v", at, secured, err)
		} else if secured {
			if text, _ := io.ReadAll(conn); string(text) != "hello" {
				t.Errorf("read %q", text)
			}
		}
		_ = dialer.Close()
	}
}
