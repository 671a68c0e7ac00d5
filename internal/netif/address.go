package netif

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"os"
	"slices"
	"strings"
)

const (
	addressHeader = len(NetworkID{}) + 2
	maxIPs        = 16

	// MaxAddress is the most bytes of a marshalled Address.
	MaxAddress = addressHeader + maxIPs*17 + 19
)

// NetworkID tells network namespaces apart, on one host or several.
type NetworkID [8]byte

// Address says how to reach a listener. It is comparable.
type Address struct {
	Network NetworkID
	Port    uint16 // 0 if there is no listener
	ips     string // each is its length, 4 or 16, and then its bytes

	// Forwarded is from GOCCL_ADVERTISE, or zero. Its port is 0 if that is Port.
	Forwarded netip.AddrPort
}

// MakeAddress takes the IP addresses with the best first.
func MakeAddress(network NetworkID, port uint16, ips ...netip.Addr) Address {
	var packed []byte
	for _, ip := range ips[:min(len(ips), maxIPs)] {
		packed = appendIP(packed, ip)
	}
	return Address{Network: network, Port: port, ips: string(packed)}
}

func appendIP(b []byte, ip netip.Addr) []byte {
	return append(append(b, byte(ip.BitLen()/8)), ip.AsSlice()...)
}

// Marshal keeps as many IP addresses as fit in limit bytes.
func (a Address) Marshal(limit int) []byte {
	b := binary.BigEndian.AppendUint16(slices.Clone(a.Network[:]), a.Port)
	if a.Forwarded.IsValid() { // It goes first, like an IP address that is two bytes longer.
		forwarded, _ := a.Forwarded.MarshalBinary() // It never fails.
		b = append(append(b, byte(len(forwarded))), forwarded...)
	}
	for _, ip := range a.IPs() {
		if longer := appendIP(b, ip); len(longer) <= limit {
			b = longer
		}
	}
	return b
}

// ParseAddress reads what Marshal wrote, which zeros may follow.
func ParseAddress(b []byte) (Address, bool) {
	if len(b) < addressHeader {
		return Address{}, false
	}
	var forwarded netip.AddrPort
	rest := b[addressHeader:min(len(b), MaxAddress)]
	if len(rest) > 0 && (rest[0] == 6 || rest[0] == 18) && len(rest) > int(rest[0]) {
		_ = forwarded.UnmarshalBinary(rest[1 : 1+rest[0]]) // Both lengths are valid.
		rest = rest[1+rest[0]:]
	}
	a := MakeAddress(NetworkID(b), binary.BigEndian.Uint16(b[addressHeader-2:]), Address{ips: string(rest)}.IPs()...)
	a.Forwarded = forwarded
	return a, true
}

// IPs lists the IP addresses on offer.
func (a Address) IPs() (ips []netip.Addr) {
	for rest := []byte(a.ips); len(rest) > 0 && len(rest) > int(rest[0]); {
		end := 1 + int(rest[0])
		ip, ok := netip.AddrFromSlice(rest[1:end])
		if !ok {
			break
		}
		ips = append(ips, ip)
		rest = rest[end:]
	}
	return ips
}

// IsForwarded reports whether one of a's routes leads there only through GOCCL_ADVERTISE.
func (a Address) IsForwarded(route netip.AddrPort) bool {
	return a.Forwarded.IsValid() && (route.Port() != a.Port || !slices.Contains(a.IPs(), route.Addr()))
}

// Routes lists the addresses at which to reach a, for a process whose own address is from. Inside one network namespace they
// are loopback's. Between two, it leaves out any IP address that both have, such as docker0's, since that leads back to this
// host. A forwarded address comes last, since a neighbour has a shorter way.
func (a Address) Routes(from Address) (routes []Route) {
	ips, own := a.IPs(), from.IPs()
	if a.Network == from.Network {
		ips = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	}
	for _, ip := range ips {
		if a.Port != 0 && (ip.IsLoopback() || !slices.Contains(own, ip)) {
			routes = append(routes, Route{AddrPort: netip.AddrPortFrom(ip, a.Port)})
		}
	}
	switch {
	case !a.Forwarded.IsValid() || a.Network == from.Network:
	case a.Forwarded.Port() == 0:
		routes = append(routes, Route{AddrPort: netip.AddrPortFrom(a.Forwarded.Addr(), a.Port)})
	default:
		routes = append(routes, Route{a.Forwarded, a.Port})
	}
	return routes
}

// KernelID is the same in every container of a host, and differs between hosts.
func KernelID() string {
	if id, err := os.ReadFile("/proc/sys/kernel/random/boot_id"); err == nil {
		return strings.TrimSpace(string(id))
	}
	name, _ := os.Hostname()
	return name
}

// LocalNetwork identifies the calling thread's network namespace.
func LocalNetwork() NetworkID {
	namespace, _ := os.Readlink("/proc/thread-self/ns/net") // without /proc, assume that a host has one
	sum := sha256.Sum256([]byte(KernelID() + namespace))
	return NetworkID(sum[:])
}
