package quantized

import (
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
)

// bufferBytes is the size of each of a Workspace's two buffers. One segment then has about 32 MiB of float32, in 8 bits.
const bufferBytes = 8 << 20

// Workspace is the GPU memory of one rank's quantized calls. The device's lock guards it. The zero value has none yet.
type Workspace struct {
	device.IdleClient
	memory     cuda.Ptr
	deregister func()

	tail  cuda.Event // follows the last call or replay
	graph uint64     // the capture that has the last call, or zero
}

// open needs a Session.
func (w *Workspace) open(c *device.Comm) (err error) {
	if w.deregister != nil {
		return nil
	}
	c.Mu.Lock()
	c.Attach(w)
	c.Mu.Unlock()
	if w.tail == 0 {
		if w.tail, err = c.Device().NewEvent(); err != nil {
			return err
		}
	}
	if w.memory == 0 {
		if w.memory, err = c.Device().Alloc(2 * bufferBytes); err != nil {
			return err
		}
	}
	w.deregister, err = c.Register(w.memory)
	return err
}

// Allocated is for device.Client.
func (w *Workspace) Allocated() int {
	if w.memory == 0 {
		return 0
	}
	return 2 * bufferBytes
}

// Collect ignores errors: they mean that the context is lost, and with it what was to be freed.
func (w *Workspace) Collect(gpu cuda.Context, final bool) {
	if !final {
		return
	}
	if w.deregister != nil {
		w.deregister()
	}
	if w.memory != 0 {
		_ = gpu.Free(w.memory)
	}
	if w.tail != 0 {
		_ = gpu.DestroyEvent(w.tail)
	}
}
