package netif

import (
	"encoding/binary"
	"math"
	"net"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// speedOf is the lower of an interface's own speed and the rate that a token bucket holds it to, or 0 if neither is
// known. Both come from the kernel rather than /sys, which may describe another namespace.
func speedOf(i net.Interface) float64 {
	speed, rate := wireSpeed(i.Name), shapedRate(i.Index)
	if rate > 0 && (speed == 0 || rate < speed) {
		return rate
	}
	return speed
}

func wireSpeed(name string) float64 {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	settings := [22]uint16{} // struct ethtool_cmd
	const speedLow, speedHigh = 6, 14
	*(*uint32)(unsafe.Pointer(&settings)) = unix.ETHTOOL_GSET
	request := struct { // struct ifreq
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: unsafe.Pointer(&settings)}
	copy(request.name[:], name)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	megabits := uint32(settings[speedHigh])<<16 | uint32(settings[speedLow])
	if errno != 0 || megabits == math.MaxUint32 || megabits == math.MaxUint16 {
		return 0
	}
	return float64(megabits) * 1e6 / 8
}

// shapedRate reads the interface's root queue, if that is a tbf.
func shapedRate(index int) (rate float64) {
	const (
		tcmsgSize, indexAt, parentAt, root = 20, 4, 12, 0xffffffff
		kind, options                      = 1, 2 // attributes of a queue
		parameters, rateAt, rate64         = 1, 8, 4
	)
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	request, order := make([]byte, unix.NLMSG_HDRLEN+tcmsgSize), binary.NativeEndian
	_, _ = binary.Encode(request, order, unix.NlMsghdr{
		Len: uint32(len(request)), Type: unix.RTM_GETQDISC, Flags: unix.NLM_F_REQUEST | unix.NLM_F_DUMP,
	})
	if unix.Sendto(fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}) != nil {
		return 0
	}
	for buffer := make([]byte, 32<<10); ; {
		n, _, err := unix.Recvfrom(fd, buffer, unix.MSG_DONTWAIT) // the kernel answers as it is asked
		if err != nil {
			return 0
		}
		messages, _ := syscall.ParseNetlinkMessage(buffer[:n])
		for _, m := range messages {
			if m.Header.Type != unix.RTM_NEWQDISC || len(m.Data) < tcmsgSize {
				return 0
			}
			queue := attributes(m.Data[tcmsgSize:])
			if int(order.Uint32(m.Data[indexAt:])) != index || order.Uint32(m.Data[parentAt:]) != root ||
				unix.ByteSliceToString(queue[kind]) != "tbf" {
				continue
			}
			bucket := attributes(queue[options])
			if len(bucket[rate64]) == 8 {
				return float64(order.Uint64(bucket[rate64]))
			}
			if len(bucket[parameters]) >= rateAt+4 {
				return float64(order.Uint32(bucket[parameters][rateAt:]))
			}
		}
	}
}

// attributes splits netlink's attributes by type.
func attributes(b []byte) map[uint16][]byte {
	const header, flags = unix.SizeofRtAttr, unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER
	found := map[uint16][]byte{}
	for len(b) >= header {
		length := int(binary.NativeEndian.Uint16(b))
		if length < header || length > len(b) {
			break
		}
		found[binary.NativeEndian.Uint16(b[2:])&^flags] = b[header:length]
		b = b[min((length+3)&^3, len(b)):]
	}
	return found
}
