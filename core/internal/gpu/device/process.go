package device

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
)

// Process holds the GPUs that a process's communicators use. Tests make several, over a double of the driver.
type Process struct {
	Load      func() (cuda.Driver, error)
	NewEngine func(*Device) Engine

	// NeedsPeerKernels has each GPU load them when it is opened, as it does if the process sees several. Later, a stream may be waiting
	// for the very call that loads them.
	NeedsPeerKernels atomic.Bool

	mu      sync.Mutex
	devices map[int]*Device // by ordinal
}

// Locator finds the ordinal of the GPU that a communicator is to use.
type Locator func(cuda.Driver) (ordinal int, err error)

// acquire returns the GPU that locate names, and opens it if need be.
func (p *Process) acquire(locate Locator) (*Device, error) {
	driver, err := p.Load()
	if err != nil {
		return nil, fault.New(fault.InvalidUsage, "%s", fault.From(err).Message)
	}
	ordinal, err := locate(driver)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	d := p.devices[ordinal]
	if d == nil {
		if d, err = p.open(driver, ordinal); err != nil {
			return nil, fault.Wrap(fault.CUDA, err, "cannot use GPU %d", ordinal)
		}
		if p.devices == nil {
			p.devices = map[int]*Device{}
		}
		p.devices[ordinal] = d
		p.updateOthers()
		fault.Go(d.FailAll, func() { d.runReclaimer(p) })
	}
	d.users++
	return d, nil
}

// release undoes so many acquires, and reports whether that closed the device. It closes it under the lock, so that no new
// communicator can enqueue a wait on that GPU meanwhile.
func (p *Process) release(d *Device, users int) (closed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	d.users -= users
	if d.users > 0 {
		return false
	}
	delete(p.devices, d.Ordinal)
	p.updateOthers()
	d.close()
	return true
}

// updateOthers gives each device the list of the rest. It needs p.mu.
func (p *Process) updateOthers() {
	for _, d := range p.devices {
		d.SetOthers(slices.DeleteFunc(slices.Collect(maps.Values(p.devices)), func(other *Device) bool { return other == d }))
	}
}

// SetOthers replaces the list that Others returns.
func (d *Device) SetOthers(others []*Device) { d.others.Store(&others) }

// Others are the other GPUs that the process has open. It needs no lock.
func (d *Device) Others() []*Device {
	if others := d.others.Load(); others != nil {
		return *others
	}
	return nil
}

// Foreign reports whether a stream is on another GPU, which can reach neither this one's flags nor its events.
func (d *Device) Foreign(s cuda.Stream) bool {
	if len(d.Others()) == 0 {
		return false
	}
	ordinal, err := d.Driver.DeviceOf(s)
	return err == nil && ordinal != d.Ordinal
}
