package control

import (
	"net"
	"net/netip"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"goccl/internal/handshake"
)

func TestBothWaysToFindASocketsOwner(t *testing.T) {
	lookups := map[string]func(local, remote netip.AddrPort) (int, error){"netlink": ownerByNetlink, "proc": ownerByProc}
	for _, host := range []string{"127.0.0.1", "::1"} {
		l, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
		if err != nil {
			t.Logf("this machine has no %s", host)
			continue
		}
		defer l.Close()
		dialed := connectTo(t, route{network: "tcp", address: l.Addr().String()})
		accepted, err := l.Accept()
		if err != nil {
			t.Fatal(err)
		}
		defer accepted.Close()
		client, server := addressOf(dialed.LocalAddr()), addressOf(dialed.RemoteAddr())
		for name, ownerOf := range lookups {
			for _, ends := range [][2]netip.AddrPort{{client, server}, {server, client}} {
				if owner, err := ownerOf(ends[0], ends[1]); err != nil || owner != os.Geteuid() {
					t.Errorf("%s: %v belongs to %d, %v", name, ends, owner, err)
				}
			}
			if owner, err := ownerOf(server, netip.AddrPortFrom(client.Addr(), 1)); err == nil {
				t.Errorf("%s: a connection that does not exist belongs to %d", name, owner)
			}
		}
		_ = dialed.Close()
		for name, ownerOf := range lookups {
			if owner, err := ownerOf(client, server); err == nil {
				t.Errorf("%s: a closed socket belongs to %d", name, owner)
			}
		}
	}
}

// A server must not count on its clients to check whose it is.
func TestAServerWithNoTokenHangsUpOnAnotherUser(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer Serve(handshake.NewListener(l), testSettings).Stop()
	for _, user := range []int{os.Geteuid(), os.Geteuid() + 1} {
		conn := connectAs(t, user, l.Addr().String())
		if err := handshake.Dial(conn, TokenKey("")); err != nil {
			t.Fatal(err)
		}
		_, _ = conn.Write([]byte("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"))
		n, err := conn.Read(make([]byte, 1))
		if admitted := n > 0; admitted != (user == os.Geteuid()) {
			t.Errorf("user %d read %d bytes, %v", user, n, err)
		}
		_ = conn.Close()
	}
}

// connectAs uses that a socket belongs to the file system user of the thread that makes it.
func connectAs(t *testing.T, user int, address string) net.Conn {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	own, _ := unix.SetfsuidRetUid(user)
	defer func() { _ = unix.Setfsuid(own) }()
	if now, _ := unix.SetfsuidRetUid(user); now != user {
		t.Skip("only root can make another user's socket")
	}
	return connectTo(t, route{network: "tcp", address: address})
}
