package netns

import (
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
)

// RelayCeiling measures the most that the relay carries on this machine, in bytes a second of all directions together.
// It runs plain TCP both ways, for about this long, through a relay with no limit on its rate.
func RelayCeiling(duration time.Duration) (float64, error) {
	// Some delay makes frames leave the CPU's cache, as on a long link. Much would make TCP's window the limit.
	n, err := New(Config{Hosts: 2, NoIPv6: true, Delay: 2 * time.Millisecond})
	if err != nil {
		return 0, err
	}
	defer n.Close()
	rate, err := throughput(n.Hosts[0], n.Hosts[1], 4, duration/3, duration*2/3)
	return rate, errors.Wrap(err, "measure the relay")
}

// throughput fills some TCP connections in both directions, and returns the bytes a second that arrive after the warm-up.
func throughput(a, b *Host, streams int, warmUp, duration time.Duration) (float64, error) {
	var running sync.WaitGroup
	defer running.Wait()
	var arrived atomic.Int64
	for range streams {
		ends, err := connect(a, b, b.IPv4)
		if err != nil {
			return 0, err
		}
		for _, conn := range ends {
			defer conn.Close()
			running.Go(func() { repeat(conn.Write, new(atomic.Int64)) })
			running.Go(func() { repeat(conn.Read, &arrived) })
		}
	}
	time.Sleep(warmUp)
	start, before := time.Now(), arrived.Load()
	time.Sleep(duration)
	return float64(arrived.Load()-before) / time.Since(start).Seconds(), nil
}

// repeat reads or writes until that fails.
func repeat(transfer func([]byte) (int, error), total *atomic.Int64) {
	for buffer := make([]byte, 256<<10); ; {
		n, err := transfer(buffer)
		if err != nil {
			return
		}
		total.Add(int64(n))
	}
}

// connect returns the two ends of a new TCP connection, the dialler's first.
func connect(from, to *Host, address netip.Addr) (ends [2]net.Conn, err error) {
	var listener net.Listener
	if err := to.Do(func() (err error) {
		listener, err = net.Listen("tcp", netip.AddrPortFrom(address, 0).String())
		return err
	}); err != nil {
		return ends, err
	}
	defer listener.Close()
	if err := from.Do(func() (err error) {
		ends[0], err = net.DialTimeout("tcp", listener.Addr().String(), time.Minute)
		return err
	}); err != nil {
		return ends, err
	}
	if ends[1], err = listener.Accept(); err != nil {
		ends[0].Close()
	}
	return ends, err
}
