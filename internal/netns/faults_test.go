package netns

import (
	"errors"
	"math/bits"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func mustOrSkip(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, ErrUnavailable) {
		t.Skip(err)
	}
	must(t, err)
}

func portOf(address net.Addr) uint16 { return uint16(address.(*net.TCPAddr).Port) }

func hasCarrier(t *testing.T, c *Cable) bool {
	t.Helper()
	output, err := c.host.Output("ip", "link", "show", c.Interface)
	must(t, err)
	return strings.Contains(output, "LOWER_UP")
}

func TestPullingACable(t *testing.T) {
	for name, c := range map[string]struct {
		pull, plug func(*Cable) error
		carrier    bool
	}{"link down": {(*Cable).Unplug, (*Cable).Plug, false}, "silently": {(*Cable).Cut, (*Cable).Restore, true}} {
		t.Run(name, func(t *testing.T) {
			hosts := network(t, Config{Hosts: 2, Cables: []float64{50e6, 25e6}, Relay: true})
			near, far := hosts[0].Cables[1], hosts[1].Cables[1]
			old := connected(t, hosts[0], hosts[1], far.IPv4)
			must(t, c.pull(near))
			if hasCarrier(t, near) != c.carrier {
				t.Errorf("want a carrier: %v", c.carrier)
			}
			wantSilence(t, hosts[1], serve(t, hosts[0], near.IPv4, 0))
			echo(t, hosts[0], serve(t, hosts[1], hosts[1].IPv4, 0), []byte("the other cable"))
			must(t, c.plug(near))
			transfer(t, old, []byte("still connected"))
			echo(t, hosts[0], serve(t, hosts[1], far.IPv6, 0), []byte("after"))
		})
	}
}

func TestBytesCountsOneCable(t *testing.T) {
	hosts := network(t, Config{Hosts: 2, Cables: []float64{0, 0}, NoIPv6: true})
	transfer(t, connected(t, hosts[0], hosts[1], hosts[1].Cables[1].IPv4), make([]byte, 1e6))
	for i, cable := range hosts[0].Cables {
		sent, received, err := cable.Bytes()
		must(t, err)
		if (sent >= 1e6) != (i == 1) || received > 1e5 {
			t.Errorf("%s sent %d bytes and received %d", cable.Interface, sent, received)
		}
	}
}

func TestNAT(t *testing.T) {
	hosts := network(t, Config{Hosts: 3, Relay: true, NAT: []NAT{{Host: 1}, {Host: 2, PublicPort: 6000, Port: 5000}}})
	open, hidden, forwarded := hosts[0], hosts[1], hosts[2]
	ends := connected(t, hidden, open, open.IPv4)
	if seen := ends[1].RemoteAddr().(*net.TCPAddr).IP.String(); seen != hidden.Public.String() || hidden.IPv4 == hidden.Public {
		t.Errorf("a host at %v behind %v was seen at %s", hidden.IPv4, hidden.Public, seen)
	}
	at := func(address netip.Addr, port uint16) string { return netip.AddrPortFrom(address, port).String() }
	private := serve(t, hidden, hidden.IPv4, 5000)
	serve(t, forwarded, forwarded.IPv4, 5000)
	wantSilence(t, open, private)
	wantSilence(t, forwarded, private)
	wantSilence(t, open, at(hidden.Public, 5000))
	wantSilence(t, open, at(forwarded.Public, 5000))
	must(t, hidden.Unplug())
	if hasCarrier(t, hidden.Cable) {
		t.Error("an unplugged host has a carrier")
	}
	must(t, hidden.Plug())
	for _, from := range []*Host{open, hidden} {
		echo(t, from, at(forwarded.Public, 6000), noise(1e6))
	}
}

func TestBlockInbound(t *testing.T) {
	hosts := network(t, Config{Hosts: 2})
	old := connected(t, hosts[0], hosts[1], hosts[1].IPv4)
	mustOrSkip(t, hosts[1].BlockInbound())
	transfer(t, old, []byte("still connected"))
	for _, address := range []netip.Addr{hosts[1].IPv4, hosts[1].IPv6} {
		server := serve(t, hosts[1], address, 0)
		wantSilence(t, hosts[0], server)
		echo(t, hosts[1], server, []byte("itself"))
	}
	echo(t, hosts[1], serve(t, hosts[0], hosts[0].IPv4, 0), []byte("out"))
	must(t, hosts[1].AllowInbound())
	echo(t, hosts[0], serve(t, hosts[1], hosts[1].IPv4, 0), []byte("in"))
}

func TestReset(t *testing.T) {
	hosts := network(t, Config{Hosts: 3})
	h := hosts[0]
	first, second := connected(t, h, hosts[1], hosts[1].IPv4), connected(t, h, hosts[1], hosts[1].IPv6)
	own, others := connected(t, h, h, h.IPv4), connected(t, hosts[1], hosts[2], hosts[2].IPv4)
	reset := func(ends [2]net.Conn, wanted func(Connection) bool) {
		t.Helper()
		count, err := h.Reset(wanted)
		mustOrSkip(t, err)
		if count != 1 {
			t.Fatalf("%d connections were reset", count)
		}
		for i, want := range []error{syscall.ECONNABORTED, syscall.ECONNRESET} {
			if _, err := ends[i].Read(make([]byte, 1)); !errors.Is(err, want) {
				t.Errorf("end %d got %v, want %v", i, err, want)
			}
		}
	}
	reset(first, func(c Connection) bool { return c.Remote.String() == first[0].RemoteAddr().String() })
	transfer(t, second, []byte("spared"))
	reset(second, nil)
	transfer(t, own, []byte("spared"))
	transfer(t, others, []byte("spared"))
}

// sumInSoftware turns off a device's checksum offload. Whoever gets its packets then verifies them.
func sumInSoftware(t *testing.T, s *namespace, device string) {
	t.Helper()
	must(t, s.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		request := struct {
			name  [unix.IFNAMSIZ]byte
			value *[2]uint32
			_     [16]byte
		}{value: &[2]uint32{unix.ETHTOOL_STXCSUM, 0}}
		copy(request.name[:], device)
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
			return errno
		}
		return nil
	}))
}

func TestAFlippedBitReachesTheProgram(t *testing.T) {
	for name, offload := range map[string]bool{"with checksum offload": true, "without": false} {
		t.Run(name, func(t *testing.T) {
			hosts := network(t, Config{Hosts: 2, Relay: true})
			if !offload {
				sumInSoftware(t, hosts[0].namespace, Interface)
				sumInSoftware(t, hosts[1].network.hub, hosts[1].port)
			}
			for _, address := range []netip.Addr{hosts[1].IPv4, hosts[1].IPv6} {
				damaged, spared := connected(t, hosts[0], hosts[1], address), connected(t, hosts[0], hosts[1], address)
				port := portOf(damaged[1].LocalAddr())
				flipped, err := hosts[1].FlipBit(func(s Segment) bool { return s.To == port })
				must(t, err)
				for want, ends := range [][2]net.Conn{spared, damaged} {
					count := 0
					for _, b := range transfer(t, ends, make([]byte, 100_000)) {
						count += bits.OnesCount8(b)
					}
					if count != want {
						t.Fatalf("%d bits were flipped on the way to %v, want %d", count, address, want)
					}
				}
				<-flipped
			}
		})
	}
}

func TestFlipBitNeedsARelay(t *testing.T) {
	if _, err := network(t, Config{Hosts: 2})[0].FlipBit(nil); err == nil {
		t.Error("a flip that can never happen was accepted")
	}
}

// A listener on every address holds IPv4 connections in IPv6 sockets.
func TestResetThroughNATAtADualStackListener(t *testing.T) {
	hosts := network(t, Config{Hosts: 2, NAT: []NAT{{Host: 0}}})
	serve(t, hosts[1], netip.IPv6Unspecified(), 5000)
	server := netip.AddrPortFrom(hosts[1].IPv4, 5000)
	conn, err := dial(hosts[0], server.String(), time.Minute)
	must(t, err)
	defer conn.Close()
	must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	transfer(t, [2]net.Conn{conn, conn}, []byte("accepted"))
	_, err = hosts[1].Reset(func(c Connection) bool { return c.Local == server && c.Remote.Addr() == hosts[0].Public })
	mustOrSkip(t, err)
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %v, want a reset", err)
	}
}
