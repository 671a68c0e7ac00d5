package shared

// What a process that has ranks on several GPUs must mind.

import (
	"maps"
	"slices"

	"goccl/core/internal/cuda"
)

// introduce tells each device of the others. It needs p.mu.
func (p *process) introduce() {
	for _, d := range p.devices {
		d.siblings.Store(new(slices.DeleteFunc(slices.Collect(maps.Values(p.devices)), func(other *device) bool { return other == d })))
	}
}

func (d *device) others() []*device {
	if others := d.siblings.Load(); others != nil {
		return *others
	}
	return nil
}

// ifCalm runs what frees memory, unless that could wait for another rank. Freeing waits for every GPU of the process that has
// peer access too, so those must be calm, and stay so.
func (d *device) ifCalm(free func()) {
	if !d.calm() {
		return
	}
	for _, other := range d.others() {
		if !other.mu.TryLock() {
			return
		}
		defer other.mu.Unlock()
		if !other.calmWith(func(c *Comm) bool { return c.idle }) { // as its own janitor last saw
			return
		}
	}
	free()
}

// foreign reports whether a stream is on another GPU, which can reach neither this one's flags nor its events.
func (d *device) foreign(s cuda.Stream) bool {
	if len(d.others()) == 0 {
		return false
	}
	ordinal, err := d.driver.DeviceOf(s)
	return err == nil && ordinal != d.ordinal
}

// advanceOthers takes the steps that only this thread may: those of calls that it has captured on the other GPUs.
func (s *session) advanceOthers(d *device) (moved bool) {
	for _, other := range d.others() {
		if other.hasPending.Load() && s.enter(other) == nil {
			moved = other.advance(true) || moved
		}
	}
	return moved
}
