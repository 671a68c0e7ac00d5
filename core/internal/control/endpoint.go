package control

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
)

const (
	endpointHeader = len(nodeID{}) + len(networkID{}) + 2
	maxAddresses   = 16
)

type (
	// nodeID is random. A process gets a new one each time that it starts serving.
	nodeID [12]byte
	// networkID tells network namespaces apart, on one host or several.
	networkID [8]byte
)

// endpoint says how to reach a node. It is comparable, so that communicators can share one copy.
type endpoint struct {
	node    nodeID
	network networkID
	port    uint16
	ips     string // each is its length, 4 or 16, and then its bytes
}

func (id nodeID) socket() string { return "@goccl-control-" + hex.EncodeToString(id[:]) }

// marshal keeps as many addresses as fit in limit bytes.
func (e endpoint) marshal(limit int) []byte {
	b := binary.BigEndian.AppendUint16(slices.Concat(e.node[:], e.network[:]), e.port)
	for _, ip := range e.addresses() {
		if packed := packAddresses(ip); len(b)+len(packed) <= limit {
			b = append(b, packed...)
		}
	}
	return b
}

func parseEndpoint(b []byte) (e endpoint, ok bool) {
	if len(b) < endpointHeader {
		return e, false
	}
	e.node, e.network = nodeID(b), networkID(b[len(e.node):])
	e.port, e.ips = binary.BigEndian.Uint16(b[endpointHeader-2:]), string(b[endpointHeader:])
	e.ips = packAddresses(e.addresses()...) // drops padding
	return e, true
}

func packAddresses(ips ...netip.Addr) string {
	var b []byte
	for _, ip := range ips {
		b = append(append(b, byte(ip.BitLen()/8)), ip.AsSlice()...)
	}
	return string(b)
}

func (e endpoint) addresses() (ips []netip.Addr) {
	for rest := []byte(e.ips); len(rest) > 0 && len(rest) > int(rest[0]) && len(ips) < maxAddresses; {
		end := 1 + int(rest[0])
		ip, ok := netip.AddrFromSlice(rest[1:end])
		if !ok {
			break
		}
		ips, rest = append(ips, ip), rest[end:]
	}
	return ips
}

// route is a pair of arguments for net.Dial.
type route struct{ network, address string }

// routes lists the ways to e from the given network. Inside one network that is the Unix socket alone.
func (e endpoint) routes(from networkID) (routes []route) {
	if from == e.network {
		return []route{{"unix", e.node.socket()}}
	}
	for _, ip := range e.addresses() {
		routes = append(routes, route{"tcp", netip.AddrPortFrom(ip, e.port).String()})
	}
	return routes
}

// localAddresses lists where other hosts might reach this one. IPv4 and IPv6 alternate, so that a list cut short
// has both.
func localAddresses() []netip.Addr {
	var v4, v6, ips []netip.Addr
	found, _ := net.InterfaceAddrs() // a sandbox may refuse; ranks on this host need no address
	for _, address := range found {
		prefix, err := netip.ParsePrefix(address.String())
		switch ip := prefix.Addr(); {
		case err != nil || !ip.IsGlobalUnicast():
		case ip.Is4():
			v4 = append(v4, ip)
		default:
			v6 = append(v6, ip)
		}
	}
	for i := range max(len(v4), len(v6)) {
		for _, family := range [][]netip.Addr{v4, v6} {
			if i < len(family) && len(ips) < maxAddresses {
				ips = append(ips, family[i])
			}
		}
	}
	return ips
}

func hostName() string {
	if name, err := os.Hostname(); err == nil {
		return name
	}
	return "unknown"
}

// kernelID is the same in every container of a host, and differs between hosts.
func kernelID() string {
	if id, err := os.ReadFile("/proc/sys/kernel/random/boot_id"); err == nil {
		return strings.TrimSpace(string(id))
	}
	return hostName()
}

// localNetwork ignores NCCL_HOSTID: ranks that pretend to be on different hosts still share their sockets.
func localNetwork() networkID {
	namespace, _ := os.Readlink("/proc/self/ns/net") // without /proc, assume that a host has one
	sum := sha256.Sum256([]byte(kernelID() + namespace))
	return networkID(sum[:])
}
