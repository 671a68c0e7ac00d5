package fdpass

import (
	"net"
	"testing"

	"goccl/internal/fork"

	"golang.org/x/sys/unix"
)

func TestOnlyAValidHandleGetsTheFile(t *testing.T) {
	fd, err := unix.MemfdCreate("test", 0)
	if err != nil {
		t.Fatal(err)
	}
	file := fork.Adopt(fd)
	defer file.Close()
	_, _ = unix.Write(fd, []byte("lent"))
	first, _ := Export(file)
	second, err := Export(file)
	if err != nil {
		t.Fatal(err)
	}
	Revoke(first)
	for _, bad := range []Handle{first, {Server: second.Server}} {
		if _, err := Import(bad); err == nil {
			t.Errorf("%x was honoured", bad)
		}
	}
	borrowed, err := Import(second)
	if err != nil {
		t.Fatal(err)
	}
	defer borrowed.Close()
	Revoke(second)
	text := make([]byte, 4)
	if _, err := unix.Pread(borrowed.FD, text, 0); err != nil || string(text) != "lent" {
		t.Errorf("read %q, %v", text, err)
	}
	if _, err := net.Dial("unix", second.socket()); err == nil {
		t.Error("the socket outlives the last exported file")
	}
}
