package netns

import (
	"encoding/binary"
	"net"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	maxFrame = 1 << 17 // the kernel passes up to 64 KiB of TCP as one

	// The fields of struct virtio_net_hdr, and what follows it.
	flagsAt, gsoTypeAt, gsoSizeAt, checksumStartAt, checksumOffsetAt = 0, 1, 4, 6, 8
	ethernetAt, packetAt                                             = 10, 10 + 14

	ipv4Header, ipv6Header, tcpHeader  = 20, 40, 20 // without options
	tcpSequence, tcpFlags, tcpChecksum = 4, 13, 16
	tcpFIN, tcpPSH                     = 0x01, 0x08
)

type mac [6]byte

func (m mac) String() string { return net.HardwareAddr(m[:]).String() }
func (m mac) isGroup() bool  { return m[0]&1 != 0 }

// A frame is a virtio header and an Ethernet frame. The header may say that the frame stands for many TCP packets of one
// size, and that their checksums are still to be made.
type frame []byte

func (f frame) destination() mac { return mac(f[ethernetAt:]) }
func (f frame) isIPv4() bool     { return binary.BigEndian.Uint16(f[packetAt-2:]) == unix.ETH_P_IP }
func (f frame) isIPv6() bool     { return binary.BigEndian.Uint16(f[packetAt-2:]) == unix.ETH_P_IPV6 }

// tcp returns where the TCP header and the payload start, if the frame has them.
func (f frame) tcp() (header, payload int, ok bool) {
	switch {
	case len(f) < packetAt+ipv4Header+tcpHeader:
		return 0, 0, false
	case f.isIPv4() && f[packetAt+9] == unix.IPPROTO_TCP:
		header = packetAt + 4*int(f[packetAt]&0xf)
	case f.isIPv6() && f[packetAt+6] == unix.IPPROTO_TCP:
		header = packetAt + ipv6Header
	default:
		return 0, 0, false
	}
	if len(f) < header+tcpHeader {
		return 0, 0, false
	}
	payload = header + 4*int(f[header+12]>>4)
	return header, payload, payload <= len(f)
}

// survivors asks lost about each packet that the frame stands for, and calls keep with each run of the others. Losing whole
// frames would lose 45 packets at a time, which TCP takes quite differently.
func (f frame) survivors(lost func() bool, keep func(frame)) {
	header, payload, isTCP := f.tcp()
	size := int(binary.NativeEndian.Uint16(f[gsoSizeAt:]))
	if !isTCP || f[gsoTypeAt] == unix.VIRTIO_NET_HDR_GSO_NONE || size == 0 {
		if !lost() {
			keep(f)
		}
		return
	}
	start := payload
	for at := payload; at < len(f); at += size {
		if lost() {
			if at > start {
				keep(f.part(header, payload, start, at))
			}
			start = at + size
		}
	}
	if start == payload {
		keep(f)
	} else if start < len(f) {
		keep(f.part(header, payload, start, len(f)))
	}
}

// part returns a new frame whose payload is f[start:end].
func (f frame) part(header, payload, start, end int) frame {
	p := slices.Concat(f[:payload], f[start:end])
	sequence := p[header+tcpSequence:]
	binary.BigEndian.PutUint32(sequence, binary.BigEndian.Uint32(sequence)+uint32(start-payload))
	if end < len(f) {
		p[header+tcpFlags] &^= tcpFIN | tcpPSH
	}
	clear(p[gsoTypeAt+1 : gsoSizeAt]) // a hint of how much to keep in one piece, which may now be past the end
	if ip := p[packetAt:header]; p.isIPv4() {
		binary.BigEndian.PutUint16(ip[2:], uint16(len(p)-packetAt))
		clear(ip[10:12])
		binary.BigEndian.PutUint16(ip[10:], ^onesSum(ip, 0))
	} else {
		binary.BigEndian.PutUint16(ip[4:], uint16(len(p)-header))
	}
	p.deferChecksum(header)
	return p
}

// deferChecksum makes TCP's checksum right for whatever the payload now is. Like a sender with checksum offload, it sums
// the pseudo-header, and leaves the rest to the kernel.
func (f frame) deferChecksum(header int) {
	addresses := f[packetAt+12 : packetAt+ipv4Header]
	if f.isIPv6() {
		addresses = f[packetAt+8 : packetAt+ipv6Header]
	}
	binary.BigEndian.PutUint16(f[header+tcpChecksum:], onesSum(addresses, unix.IPPROTO_TCP+len(f)-header))
	f[flagsAt] = unix.VIRTIO_NET_HDR_F_NEEDS_CSUM
	binary.NativeEndian.PutUint16(f[checksumStartAt:], uint16(header-ethernetAt))
	binary.NativeEndian.PutUint16(f[checksumOffsetAt:], tcpChecksum)
}

// onesSum adds 16-bit words to sum, in ones' complement.
func onesSum(words []byte, sum int) uint16 {
	for ; len(words) > 0; words = words[2:] {
		sum += int(binary.BigEndian.Uint16(words))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return uint16(sum)
}
