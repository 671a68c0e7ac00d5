package tcp

import (
	"sync"
	"sync/atomic"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/fork"
	"goccl/transport"
)

// poller is a thread that waits on sockets for others. It rings the doorbell when a frame arrives while the links' user
// sleeps, and tells a link when an outward socket has room or has ended.
type poller struct {
	doorbell transport.Doorbell
	events   int // an epoll of arrivals, stopper, and the outward sockets
	arrivals int // an epoll of the inward sockets
	stopper  int // an eventfd that ends run
	files    []fork.File
	watching atomic.Bool
	outward  sync.Map // of *link, by descriptor
}

func newPoller(doorbell transport.Doorbell) (_ *poller, err error) {
	p := &poller{doorbell: doorbell}
	own := func(fd int, failed error) int {
		if failed != nil {
			err = failed
			return -1
		}
		p.files = append(p.files, fork.Adopt(fd))
		return fd
	}
	p.events, p.arrivals = own(unix.EpollCreate1(unix.EPOLL_CLOEXEC)), own(unix.EpollCreate1(unix.EPOLL_CLOEXEC))
	p.stopper = own(unix.Eventfd(0, unix.EFD_CLOEXEC))
	if err == nil {
		err = register(p.events, p.stopper, unix.EPOLLIN)
	}
	if err != nil {
		p.close()
		return nil, errors.Wrap(err, "making a poller")
	}
	return p, nil
}

func register(epoll, fd int, events uint32) error {
	event := unix.EpollEvent{Events: events, Fd: int32(fd)}
	if unix.EpollCtl(epoll, unix.EPOLL_CTL_MOD, fd, &event) == nil {
		return nil
	}
	return unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &event)
}

// addInward watches a socket for frames. It is edge-triggered, because data that nobody wants yet must not keep the links'
// user awake.
func (p *poller) addInward(fd int) error { return register(p.arrivals, fd, unix.EPOLLIN|unix.EPOLLET) }

// watchArrivals asks for one ring when a frame next arrives. It ignores a failure, because the caller's sleep has a limit,
// after which it asks again.
func (p *poller) watchArrivals() {
	if !p.watching.Swap(true) && register(p.events, p.arrivals, unix.EPOLLIN|unix.EPOLLONESHOT) != nil {
		p.watching.Store(false)
	}
}

// watchOutward tells l, once, when the socket has ended, or has room if that is asked for.
func (p *poller) watchOutward(fd int, l *link, forRoom bool) error {
	if _, known := p.outward.Load(fd); !known {
		p.outward.Store(fd, l)
	}
	events := uint32(unix.EPOLLRDHUP | unix.EPOLLONESHOT)
	if forRoom {
		events |= unix.EPOLLOUT
	}
	return register(p.events, fd, events)
}

func (p *poller) forget(fd int) { p.outward.Delete(fd) }

// run returns nil after stop.
func (p *poller) run() error {
	var events, ignored [64]unix.EpollEvent
	for {
		n, err := unix.EpollWait(p.events, events[:], -1)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return errors.Wrap(err, "waiting for sockets")
		}
		for _, event := range events[:max(n, 0)] {
			switch fd := int(event.Fd); fd {
			case p.stopper:
				return nil
			case p.arrivals:
				p.watching.Store(false)
				for taken := len(ignored); taken == len(ignored); {
					taken, _ = unix.EpollWait(p.arrivals, ignored[:], 0) // what is left rings again
				}
			default:
				if l, ok := p.outward.Load(fd); ok {
					l.(*link).socketChanged(fd)
				}
			}
		}
		p.doorbell.Ring()
	}
}

// stop cannot fail: an eventfd refuses a write only when its count would overflow.
func (p *poller) stop() { _, _ = unix.Write(p.stopper, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

func (p *poller) close() {
	for _, file := range p.files {
		file.Close()
	}
}
