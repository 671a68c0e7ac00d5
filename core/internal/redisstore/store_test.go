package redisstore

import (
	"context"
	"io"
	"net"
	"testing"
	"time"
)

func TestCloseEndsAHandshakeThatGetsNoAnswer(t *testing.T) {
	mute, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer mute.Close()
	s, err := Open("rediss://" + mute.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ended := make(chan error)
	go func() {
		_, err := s.Await(ctx, "key", "")
		ended <- err
	}()
	conn, err := mute.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	cancel()
	if <-ended == nil {
		t.Error("there was a notice")
	}
	s.Close()
	_ = conn.SetReadDeadline(time.Now().Add(timeToLive / 2)) // before the handshake would give up by itself
	if _, err := io.ReadAll(conn); err != nil {
		t.Error(err)
	}
}
