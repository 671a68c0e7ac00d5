package netns

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

// A Connection is a TCP connection, as one of its ends sees it.
type Connection struct{ Local, Remote netip.AddrPort }

// Reset breaks the host's established TCP connections to other hosts, or those of them that wanted picks, and returns
// how many. The program on this host gets ECONNABORTED. The other end is sent a RST, and gets ECONNRESET.
func (h *Host) Reset(wanted func(Connection) bool) (count int, err error) {
	var diag int
	if err := h.Do(func() (err error) {
		diag, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
		return err
	}); err != nil {
		return 0, errors.Wrap(err, "open a sock_diag socket")
	}
	defer unix.Close(diag)
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		request := diagRequest{Family: family, Protocol: unix.IPPROTO_TCP, States: 1 << unix.BPF_TCP_ESTABLISHED}
		sockets, err := request.send(diag, unix.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
		if err != nil {
			return count, errors.Wrap(err, "list the TCP connections")
		}
		for _, request.ID = range sockets {
			c := request.ID.connection(family)
			if remote := c.Remote.Addr(); remote.IsLoopback() || remote == c.Local.Addr() || wanted != nil && !wanted(c) {
				continue
			}
			switch _, err := request.send(diag, unix.SOCK_DESTROY, unix.NLM_F_ACK); {
			case err == nil:
				count++
			case errors.Is(err, unix.EOPNOTSUPP):
				return count, errors.Wrap(ErrUnavailable, "the kernel lacks CONFIG_INET_DIAG_DESTROY")
			case !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESTALE): // those say that it has just closed
				return count, errors.Wrapf(err, "reset the connection from %v to %v", c.Local, c.Remote)
			}
		}
	}
	return count, nil
}

// socketID is the kernel's struct inet_diag_sockid.
type socketID struct {
	LocalPort, RemotePort [2]byte
	Local, Remote         [16]byte
	Interface             uint32
	Cookie                [2]uint32
}

func (id socketID) connection(family uint8) Connection {
	end := func(address [16]byte, port [2]byte) netip.AddrPort {
		ip := netip.AddrFrom16(address).Unmap()
		if family == unix.AF_INET {
			ip = netip.AddrFrom4([4]byte(address[:]))
		}
		return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(port[:]))
	}
	return Connection{end(id.Local, id.LocalPort), end(id.Remote, id.RemotePort)}
}

// diagRequest is the kernel's struct inet_diag_req_v2.
type diagRequest struct {
	Family, Protocol, _, _ uint8
	States                 uint32
	ID                     socketID
}

// send returns the sockets that the answer lists.
func (r diagRequest) send(diag int, kind, flags uint16) (sockets []socketID, err error) {
	header := unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + binary.Size(r)), Type: kind, Flags: unix.NLM_F_REQUEST | flags}
	request, _ := binary.Append(nil, binary.NativeEndian, header)
	request, _ = binary.Append(request, binary.NativeEndian, r)
	if _, err := unix.Write(diag, request); err != nil {
		return nil, err
	}
	for buffer := make([]byte, 32<<10); ; {
		n, err := unix.Read(diag, buffer)
		if err != nil {
			return nil, err
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		if err != nil {
			return nil, err
		}
		for _, m := range messages {
			if m.Header.Type == unix.NLMSG_DONE || m.Header.Type == unix.NLMSG_ERROR {
				if code := int32(binary.NativeEndian.Uint32(m.Data)); code < 0 {
					return nil, unix.Errno(-code)
				}
				return sockets, nil
			}
			var id socketID
			if _, err := binary.Decode(m.Data[4:], binary.NativeEndian, &id); err != nil { // in struct inet_diag_msg
				return nil, err
			}
			sockets = append(sockets, id)
		}
	}
}
