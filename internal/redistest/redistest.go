package redistest

import (
	"bufio"
	"net"
	"os/exec"
	"strconv"
	"strings"
	"testing"
)

// FreePort returns one on which nothing listens at the moment.
func FreePort(t testing.TB) int {
	t.Helper()
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port
}

// Start returns the address of a server on loopback that ends with the test.
func Start(t testing.TB, options ...string) string {
	t.Helper()
	for range 10 { // another program may take the port first
		if port := FreePort(t); StartWith(t, (*exec.Cmd).Start, "127.0.0.1", port, options...) {
			return "127.0.0.1:" + strconv.Itoa(port)
		}
	}
	t.Fatal("redis-server did not start")
	return ""
}

// StartWith reports whether the server has come to accept connections. It skips the test if there is no redis-server.
func StartWith(t testing.TB, start func(*exec.Cmd) error, address string, port int, options ...string) bool {
	t.Helper()
	if _, err := exec.LookPath("redis-server"); err != nil {
		t.Skip("redis-server is not installed")
	}
	server := exec.CommandContext(t.Context(), "redis-server", append([]string{ //nolint:gosec // the test's own arguments
		"--bind", address, "--port", strconv.Itoa(port), "--save", "", "--protected-mode", "no", "--dir", t.TempDir()}, options...)...)
	log, err := server.StdoutPipe()
	if err == nil {
		err = start(server)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Wait() }) // its context has killed it
	for lines := bufio.NewScanner(log); lines.Scan(); {
		if strings.Contains(lines.Text(), "Ready to accept connections") {
			return true
		}
	}
	return false
}
