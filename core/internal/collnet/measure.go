package collnet

// All members send to all servers at once. TCP then shares the links out as the job's own traffic could, so what a server has received
// is the share of the work that suits it.

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"goccl/internal/clock"
	"goccl/internal/handshake"
)

// Data flows for so many round trips, which TCP needs to reach its speed, but within these limits.
const measuredTrips, shortestMeasure, longestMeasure = 14, 800 * time.Millisecond, 2 * time.Second

// measure returns the bytes a second that a server has received from this member.
func (with credentials) measure(ctx context.Context, address string, length time.Duration) (speed float64, err error) {
	ctx, cancel := clock.WithTimeout(ctx, dialLimit+2*length)
	defer cancel()
	c, err := with.dial(ctx, address, hello{MeasureFor: int64(length)})
	if err != nil {
		return 0, err
	}
	var writing sync.WaitGroup
	defer writing.Wait()
	defer c.reset()
	defer context.AfterFunc(ctx, c.close)()
	writing.Go(func() {
		for zeros := make([]byte, 64<<10); ; {
			if _, err := c.out.Write(zeros); err != nil {
				return
			}
		}
	})
	return speed, c.receive(&speed)
}

// beMeasured leaves out the first third of the time, in which TCP was speeding up and other members had yet to begin.
func beMeasured(c *conn, length time.Duration) {
	length = min(length, longestMeasure)
	defer clock.LimitIO(c.socket, length+handshake.Timeout)()
	var counted atomic.Int64
	var answering sync.WaitGroup
	defer answering.Wait()
	answering.Go(func() {
		time.Sleep(length / 3)
		began, before := time.Now(), counted.Load()
		time.Sleep(length - length/3)
		_ = c.send(float64(max(counted.Load()-before, 1)) / time.Since(began).Seconds()) // The member sees any failure too.
	})
	for buffer := make([]byte, 16<<10); ; {
		n, err := c.Read(buffer)
		if err != nil {
			return
		}
		counted.Add(int64(n))
	}
}
