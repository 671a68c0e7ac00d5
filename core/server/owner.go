package server

import (
	"net"

	"github.com/prometheus/procfs"
)

// localUser returns the user at the other end of a connection on loopback, or -1.
func localUser(conn net.Conn) int {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return -1
	}
	v4, _ := proc.NetTCP()  //nolint:staticcheck // netlink is faster, but this is seldom asked
	v6, _ := proc.NetTCP6() //nolint:staticcheck // likewise
	for _, socket := range append(v4, v6...) {
		theirs := net.TCPAddr{IP: socket.LocalAddr, Port: int(socket.LocalPort)}
		ours := net.TCPAddr{IP: socket.RemAddr, Port: int(socket.RemPort)}
		if theirs.String() == conn.RemoteAddr().String() && ours.String() == conn.LocalAddr().String() && socket.Inode != 0 {
			return int(socket.UID)
		}
	}
	return -1
}
