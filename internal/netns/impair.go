package netns

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

// Impair makes the host's cable lose a share of its frames and delay the rest, in each direction, until the network is
// closed. It returns a count of the frames lost. Many kernels lack netem, so this process carries the frames itself.
// Call it once for a host, and not together with Cut.
func (h *Host) Impair(loss float64, delay time.Duration) (*atomic.Int64, error) {
	for _, host := range h.network.Hosts { // so that a frame is one segment, as on a wire
		if err := host.batch("ip", "link set "+Interface+" gso_max_segs 1"); err != nil {
			return nil, err
		}
	}
	hostSide, bridgeSide, err := h.splice()
	if err != nil {
		return nil, err
	}
	lost := new(atomic.Int64)
	go carry(hostSide, bridgeSide, loss, delay, lost)
	go carry(bridgeSide, hostSide, loss, delay, lost)
	return lost, nil
}

// splice cuts the host's cable, and returns a tap on each of the two ends. The caller carries the frames between them.
func (h *Host) splice() (hostSide, bridgeSide *os.File, err error) {
	hub, inner := h.network.hub, "in"+h.port
	if err := hub.batch("ip",
		fmt.Sprintf("link add name via%s up master %s type veth peer name %s", h.port, h.bridge, inner),
		"link set "+inner+" up", "link set "+h.port+" nomaster"); err != nil {
		return nil, nil, err
	}
	hostSide, err = hub.tap(h.port, false)
	if err != nil {
		return nil, nil, err
	}
	bridgeSide, err = hub.tap(inner, false)
	return hostSide, bridgeSide, err
}

func carry(from, to *os.File, loss float64, delay time.Duration, lost *atomic.Int64) {
	type held struct {
		data []byte
		due  time.Time
	}
	delayed := make(chan held, 1<<14)
	defer close(delayed)
	go func() {
		for f := range delayed {
			time.Sleep(time.Until(f.due))
			forward(to, f.data)
		}
	}()
	chance := rand.New(rand.NewPCG(1, 2))
	eachFrame(from, func(data []byte) {
		if chance.Float64() < loss {
			lost.Add(1)
		} else {
			delayed <- held{bytes.Clone(data), time.Now().Add(delay)}
		}
	})
}

// Watch calls see with the frames on the host's cable, in both directions, until the network is closed. It misses some if see
// is slow. see runs on one goroutine, and must not keep a frame.
func (h *Host) Watch(see func(frame []byte)) error {
	tap, err := h.tap(Interface, true)
	if err == nil {
		go eachFrame(tap, see)
	}
	return err
}

func eachFrame(tap *os.File, f func([]byte)) {
	for buffer := make([]byte, maxFrame); ; {
		n, err := tap.Read(buffer)
		if err != nil {
			return
		}
		f(buffer[:n])
	}
}

// tap opens a packet socket on a device, which is closed with the namespace. Each frame starts with a virtio header, which
// keeps the note that its checksum is still to be made.
func (s *namespace) tap(device string, outgoing bool) (file *os.File, err error) {
	err = s.Do(func() error {
		link, err := net.InterfaceByName(device)
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		file = os.NewFile(uintptr(fd), device)
		go func() {
			<-s.closed
			file.Close()
		}()
		if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20) != nil { // only real root may
			_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 16<<20)
		}
		if err := unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1); err != nil {
			return err
		}
		if !outgoing {
			if err := unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1); err != nil {
				return err
			}
		}
		every := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
		return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: every, Ifindex: link.Index})
	})
	return file, errors.Wrapf(err, "open a packet socket on %s", device)
}
