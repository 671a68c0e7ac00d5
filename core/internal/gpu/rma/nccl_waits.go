package rma

// A kernel that was compiled with NCCL 2.28.9's headers cannot leave a wait, and does not say that it waits. But each of its waits
// polls this rank's part of the device communicator's resources. Unmapping that faults the kernel, and harms nothing if there is
// none.

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/poll"
	"goccl/internal/clock"
)

func (d *DeviceComm) servesNCCLKernels() bool {
	return d.NCCLBytes > 0 && d.resources.comm.Team.Size > 1
}

// limitNCCLWaits unmaps the resources once no wait on them has been able to end for as long as a failed call may hold its stream.
// It returns early if the device communicator is destroyed.
func (d *DeviceComm) limitNCCLWaits() {
	const interval = 250 * time.Millisecond
	c := d.resources.comm
	var since clock.Time
	poll.Every(interval, func() (done bool) {
		if !d.exists() {
			return true
		}
		cause := c.whyTeamIsIncomplete(true)
		switch {
		case cause == "":
		case since.IsZero():
			since = clock.Now()
		case clock.Since(since) >= c.GPU.Holds.Limit():
			c.GPU.Log.Warn("withdrawing a device communicator. A kernel that still uses it would wait for ever, and now faults the CUDA " +
				"context instead.\n  The cause: " + cause)
			_ = c.GPU.Do(true, func(g cuda.Context) error { // If it fails, the communicator is being freed, and Collect does this.
				d.resources.unmapOwn(g)
				return nil
			})
			return true
		}
		return false
	})
}

func (d *DeviceComm) exists() bool {
	c := d.resources.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	return !c.closed && c.devices[d.resources.id] == d
}

// whyTeamIsIncomplete is empty while the communicator works and no member has gone. A member that has destroyed the communicator
// counts only if orderlyToo is set.
func (c *Comm) whyTeamIsIncomplete(orderlyToo bool) string {
	if err := c.GPU.Err(); err != nil && err != fault.ErrDestroyed { //nolint:errorlint // errors.Is would match every error of its code
		return fault.From(err).Message
	}
	for member := range c.Team.Size {
		rank := c.Team.First + member
		if gone := c.Departed(rank); !gone.Learned.IsZero() && (orderlyToo || !gone.Orderly) {
			return fmt.Sprintf("rank %d is gone", rank)
		}
	}
	return ""
}

// endNCCLWaits comes before whatever waits for the kernels of a communicator that is being freed. After an orderly end they can
// all finish, so it does nothing.
func (c *Comm) endNCCLWaits(g cuda.Context) {
	if c.whyTeamIsIncomplete(false) == "" {
		return
	}
	c.mu.Lock()
	devices := slices.Collect(maps.Values(c.devices))
	c.mu.Unlock()
	for _, d := range devices {
		if d.servesNCCLKernels() {
			d.resources.unmapOwn(g)
		}
	}
}
