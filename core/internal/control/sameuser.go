package control

// With no GOCCL_TOKEN a server's key is public, and any user of the host can connect to loopback or listen there. So both
// ends of such a connection ask the kernel who owns the other.

import (
	"encoding/binary"
	"net"
	"net/netip"
	"os"

	"github.com/pkg/errors"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"goccl/internal/handshake"
)

var errUnknownUser = errors.New("cannot tell which user is at the other end of the connection; set GOCCL_TOKEN")

// CheckSameUser returns nil only if the other end of a TCP connection is a socket of this user on this host. It returns
// handshake.ErrOtherUser if that is known to be another's. A listener must have accepted the connection by then, since
// older kernels give a socket its owner only when it is accepted.
func CheckSameUser(conn net.Conn) error {
	ours, theirs := addressOf(conn.LocalAddr()), addressOf(conn.RemoteAddr())
	owner, err := ownerByNetlink(theirs, ours)
	if err != nil { // sandboxes such as gVisor have no sock_diag
		owner, err = ownerByProc(theirs, ours)
	}
	if err != nil {
		return errUnknownUser
	}
	if owner != os.Geteuid() {
		return handshake.ErrOtherUser
	}
	return nil
}

func addressOf(address net.Addr) netip.AddrPort {
	parsed, _ := netip.ParseAddrPort(address.String()) // if it is not TCP's, no socket will be found
	return parsed
}

// These are the structures of linux/inet_diag.h.
type (
	diagSocketID struct {
		LocalPort, RemotePort [2]byte // big-endian
		Local, Remote         [16]byte
		Interface             uint32
		Cookie                uint64
	}
	diagRequest struct {
		Header                      unix.NlMsghdr
		Family, Protocol, Extras, _ uint8
		States                      uint32
		ID                          diagSocketID
	}
	diagAnswer struct {
		Header                               unix.NlMsghdr
		Family, State, Timer, Retransmits    uint8
		ID                                   diagSocketID
		Expires, Unread, Unsent, User, Inode uint32
	}
)

// ownerByNetlink returns the user of the TCP socket that has these two addresses. It takes one lookup in the kernel,
// however many sockets the host has.
func ownerByNetlink(local, remote netip.AddrPort) (int, error) {
	const noCookie = ^uint64(0)
	request := diagRequest{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, ID: diagSocketID{Cookie: noCookie}}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	if local.Addr().Is4() {
		request.Family = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request.ID.LocalPort[:], local.Port())
	binary.BigEndian.PutUint16(request.ID.RemotePort[:], remote.Port())
	copy(request.ID.Local[:], local.Addr().AsSlice())
	copy(request.ID.Remote[:], remote.Addr().AsSlice())

	answer, err := askSockDiag(request)
	if err != nil {
		return 0, err
	}
	// Where no connection matches, the kernel answers with a listener on the port. A socket that has been closed has no inode,
	// and shows root as its user.
	if answer.Header.Type != unix.SOCK_DIAG_BY_FAMILY || answer.ID.RemotePort != request.ID.RemotePort || answer.Inode == 0 {
		return 0, errUnknownUser
	}
	return int(answer.User), nil
}

func askSockDiag(request diagRequest) (answer diagAnswer, err error) {
	socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return answer, errors.WithStack(err)
	}
	defer func() { _ = unix.Close(socket) }()
	message, _ := binary.Append(nil, binary.NativeEndian, request) // its size is fixed
	if err := unix.Sendto(socket, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return answer, errors.WithStack(err)
	}
	reply := make([]byte, 1024)
	size, _, err := unix.Recvfrom(socket, reply, unix.MSG_DONTWAIT) // the kernel answers before Sendto returns
	if err != nil {
		return answer, errors.WithStack(err)
	}
	_, err = binary.Decode(reply[:size], binary.NativeEndian, &answer)
	return answer, errors.WithStack(err)
}

// ownerByProc is ownerByNetlink by reading the list of all sockets.
func ownerByProc(local, remote netip.AddrPort) (int, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, errors.WithStack(err)
	}
	is := func(want netip.AddrPort, ip net.IP, port uint64) bool {
		return ip.Equal(want.Addr().AsSlice()) && port == uint64(want.Port())
	}
	// A host may lack either family.
	v4, _ := proc.NetTCP()  //nolint:staticcheck // it recommends netlink, which has been tried
	v6, _ := proc.NetTCP6() //nolint:staticcheck // likewise
	for _, socket := range append(v4, v6...) {
		if is(local, socket.LocalAddr, socket.LocalPort) && is(remote, socket.RemAddr, socket.RemPort) && socket.Inode != 0 {
			return int(socket.UID), nil
		}
	}
	return 0, errUnknownUser
}
