package netns

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"reflect"
	"sync/atomic"
	"testing"
	"time"
)

func TestMain(m *testing.M) {
	if status, ran := Rerun(context.Background()); ran {
		os.Exit(status)
	}
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func network(t *testing.T, c Config) []*Host {
	t.Helper()
	t.Parallel()
	n, err := New(c)
	if errors.Is(err, ErrUnavailable) {
		t.Skip(err)
	}
	must(t, err)
	t.Cleanup(n.Close)
	return n.Hosts
}

// serve echoes on a port of the host.
func serve(t *testing.T, h *Host, address netip.Addr, port uint16) string {
	t.Helper()
	var listener net.Listener
	must(t, h.Do(func() (err error) {
		listener, err = net.Listen("tcp", netip.AddrPortFrom(address, port).String())
		return err
	}))
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	return listener.Addr().String()
}

func dial(h *Host, address string, timeout time.Duration) (conn net.Conn, err error) {
	err = h.Do(func() error {
		conn, err = net.DialTimeout("tcp", address, timeout)
		return err
	})
	return conn, err
}

func echo(t *testing.T, from *Host, address string, data []byte) time.Duration {
	t.Helper()
	conn, err := dial(from, address, time.Minute)
	must(t, err)
	defer conn.Close()
	must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	start, back := time.Now(), make([]byte, len(data))
	go func() { _, _ = conn.Write(data) }()
	_, err = io.ReadFull(conn, back)
	if err != nil || !bytes.Equal(back, data) {
		t.Fatalf("the echo differs: %v", err)
	}
	return time.Since(start)
}

func wantSilence(t *testing.T, from *Host, address string) {
	t.Helper()
	var timeout net.Error
	if _, err := dial(from, address, 200*time.Millisecond); !errors.As(err, &timeout) || !timeout.Timeout() {
		t.Fatalf("dialling %s gave %v, want no answer", address, err)
	}
}

func TestCutAndBlock(t *testing.T) {
	hosts := network(t, Config{Hosts: 3})
	for _, address := range []netip.Addr{hosts[1].IPv4, hosts[1].IPv6} {
		server := serve(t, hosts[1], address, 5000)
		echo(t, hosts[0], server, []byte("before"))
		must(t, hosts[0].Cut())
		wantSilence(t, hosts[0], server)
		echo(t, hosts[2], server, []byte("meanwhile"))
		must(t, hosts[0].Restore())
		echo(t, hosts[0], server, []byte("after"))
	}
	must(t, hosts[1].Block(5001, 5002))
	for _, address := range []netip.Addr{hosts[1].IPv4, hosts[1].IPv6} {
		wantSilence(t, hosts[0], serve(t, hosts[1], address, 5002))
		echo(t, hosts[0], serve(t, hosts[1], address, 5003), []byte("open"))
	}
}

func TestRateIsALimit(t *testing.T) {
	hosts := network(t, Config{Hosts: 2, Rate: 10e6, NoIPv6: true})
	if took := echo(t, hosts[0], serve(t, hosts[1], hosts[1].IPv4, 0), make([]byte, 3e6)); took < 280*time.Millisecond {
		t.Errorf("3 MB crossed 10 MB/s in %v", took)
	}
}

func TestImpairAndWatch(t *testing.T) {
	hosts := network(t, Config{Hosts: 2})
	lost, err := hosts[1].Impair(0.02, 10*time.Millisecond)
	must(t, err)
	var seen atomic.Bool
	must(t, hosts[0].Watch(func(frame []byte) { seen.CompareAndSwap(false, bytes.Contains(frame, []byte("needle"))) }))
	server := serve(t, hosts[1], hosts[1].IPv4, 0)
	if took := echo(t, hosts[0], server, []byte("x")); took < 20*time.Millisecond || seen.Load() {
		t.Errorf("a round trip took %v; seen too early: %v", took, seen.Load())
	}
	echo(t, hosts[0], server, bytes.Repeat([]byte("needle"), 50000))
	if lost.Load() == 0 || !seen.Load() {
		t.Errorf("%d frames were lost; the payload was seen: %v", lost.Load(), seen.Load())
	}
}

func TestIPv6OnlyWithADeadInterface(t *testing.T) {
	hosts := network(t, Config{Hosts: 2, NoIPv4: true, Dead: true})
	must(t, hosts[0].Do(func() error {
		if links, err := net.Interfaces(); err != nil || links[1].Name != DeadInterface {
			t.Errorf("interfaces: %v, %v", links, err)
		}
		addresses, err := net.InterfaceAddrs()
		for _, address := range addresses {
			if address.(*net.IPNet).IP.To4() != nil {
				t.Errorf("the host has %v", address)
			}
		}
		return err
	}))
	wantSilence(t, hosts[0], serve(t, hosts[1], netip.MustParseAddr("fd00:100::2"), 0))
	echo(t, hosts[0], serve(t, hosts[1], hosts[1].IPv6, 0), []byte("alive"))
}

func TestOnlyProcessesInsideAreAffected(t *testing.T) {
	surroundings := func() []any {
		name, _ := os.Hostname()
		links, _ := net.Interfaces()
		mounts, _ := os.ReadFile("/proc/self/mountinfo")
		return []any{name, links, mounts}
	}
	before := surroundings()
	host := network(t, Config{Hosts: 2})[1]
	if !reflect.DeepEqual(before, surroundings()) {
		t.Error("the machine's own name, interfaces or mounts changed")
	}
	if name, err := host.Output("uname", "-n"); name != "host1\n" {
		t.Errorf("the host is called %q: %v", name, err)
	}
	sleeper := exec.Command("sleep", "60")
	must(t, host.Start(sleeper))
	host.network.Close()
	if err := sleeper.Wait(); err == nil {
		t.Error("a process outlived its network")
	}
}
