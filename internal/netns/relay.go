package netns

import (
	"math/rand/v2"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

const readsPerTurn = 16 // from one device, so that a busy one does not starve the others

// A relay joins bridges, and delays and loses the frames between them, since many kernels lack netem. It has a TAP device,
// which is a TUN device for Ethernet frames, on each bridge. A frame crosses it once, and holds up to 64 KiB of TCP.
// It limits no rate: tc does.
//
// Once run has started, its goroutine owns every field.
type relay struct {
	delay  time.Duration // one way
	loss   float64
	taps   []int
	routes map[mac]route
	line   delayLine
	chance *rand.Rand
}

// A route leads to one host.
type route struct {
	tap   int
	flips *flipQueue
}

func newRelay(roundTrip time.Duration, loss float64) *relay {
	return &relay{delay: roundTrip / 2, loss: loss, routes: map[mac]route{}, chance: rand.New(rand.NewPCG(1, 2))}
}

// start makes the devices in the hub, and carries frames until that is closed. behind lists the cables that each leads to.
func (r *relay) start(hub *namespace, devices []string, behind [][]*Cable) error {
	for i, device := range devices {
		tap, err := hub.openTAP(device)
		if err != nil {
			r.closeTAPs()
			return err
		}
		r.taps = append(r.taps, tap)
		for _, cable := range behind[i] {
			r.routes[cable.mac] = route{tap, &cable.host.flips}
		}
	}
	var stop [2]int
	if err := unix.Pipe2(stop[:], unix.O_CLOEXEC); err != nil {
		r.closeTAPs()
		return errors.Wrap(err, "start the relay")
	}
	go func() {
		<-hub.closed
		unix.Close(stop[1])
	}()
	go func() {
		r.run(stop[0])
		r.closeTAPs()
		unix.Close(stop[0])
	}()
	return nil
}

func (r *relay) closeTAPs() {
	for _, tap := range r.taps {
		unix.Close(tap)
	}
}

// run returns when stop can be read. It waits in ppoll, because Go's timers may be a millisecond late.
func (r *relay) run(stop int) {
	polled := []unix.PollFd{{Fd: int32(stop), Events: unix.POLLIN}}
	for _, tap := range r.taps {
		polled = append(polled, unix.PollFd{Fd: int32(tap), Events: unix.POLLIN})
	}
	// Waking costs more than a frame does. A nap gathers frames into batches, and adds about 1% to the delay.
	nap := unix.NsecToTimespec(int64(min(r.delay/100, 500*time.Microsecond)))
	for {
		var timeout *unix.Timespec
		if due, ok := r.line.nextDue(); ok {
			wait := unix.NsecToTimespec(int64(max(time.Until(due), 0)))
			timeout = &wait
		}
		if _, err := unix.Ppoll(polled, timeout, nil); err != nil {
			continue // a signal
		}
		if polled[0].Revents != 0 {
			return
		}
		drained := true
		for _, tap := range polled[1:] {
			if tap.Revents != 0 && !r.receive(int(tap.Fd)) {
				drained = false
			}
		}
		// A write that fails has dropped its frame, as a switch may.
		r.line.release(time.Now(), func(to int, f frame) { _, _ = unix.Write(to, f) })
		if drained && r.delay > 0 {
			_ = unix.Nanosleep(&nap, nil)
		}
	}
}

// receive moves frames from a device to the delay line, and reports whether it took them all.
func (r *relay) receive(from int) bool {
	due := time.Now().Add(r.delay)
	for range readsPerTurn {
		space := r.line.space()
		n, err := unix.Read(from, space)
		if err != nil || n < packetAt {
			return true
		}
		r.accept(from, frame(space[:n]), due)
	}
	return false
}

func (r *relay) accept(from int, f frame, due time.Time) {
	if to, ok := r.routes[f.destination()]; ok && to.tap != from {
		f.survivors(r.loses, func(part frame) {
			to.flips.apply(part, r.chance)
			r.line.add(to.tap, part, due)
		})
	} else if f.destination().isGroup() {
		for _, tap := range r.taps {
			if tap != from && !r.loses() {
				r.line.add(tap, f, due)
			}
		}
	}
}

func (r *relay) loses() bool { return r.loss > 0 && r.chance.Float64() < r.loss }

// openTAP makes a device that lasts until its descriptor is closed. The offloads spare the kernel from cutting TCP into
// packets and from summing them.
func (s *namespace) openTAP(device string) (fd int, err error) {
	err = s.Do(func() error {
		request, err := unix.NewIfreq(device)
		if err != nil {
			return err
		}
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
		fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			return errors.Wrapf(ErrUnavailable, "the relay needs /dev/net/tun: %v", err)
		}
		if err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err == nil {
			err = unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4|unix.TUN_F_TSO6)
		}
		if err != nil {
			unix.Close(fd)
		}
		return errors.Wrapf(err, "make the TAP device %s", device)
	})
	return fd, err
}
