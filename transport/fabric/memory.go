package fabric

import (
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/transport"
)

// All that the provider touches lies in one slab, which is registered once. Frames are written and read there in place
// while it has buffers to spare. After that they take heap slots, and are copied at the last moment.
const (
	contextSize = 64 // scratch space for the provider, while it has the buffer

	smallPayload = 2 << 10
	largeSize    = prefixSize + transport.SlotSize

	smallBuffers    = 128
	largeBuffers    = 48
	posted          = 16 // large buffers that wait for messages
	reservedBuffers = 8  // of each size, kept for copying heap slots at the last moment

	smallStride = contextSize + prefixSize + smallPayload
	largeStride = contextSize + largeSize
	slabSize    = largeBuffers*largeStride + smallBuffers*smallStride
)

// slab hands out buffers as slots. Buffer i has the ID -1-i, and the large ones come first.
type slab struct {
	memory       []byte
	small, large []int // free IDs
}

// newSlab locks the memory itself. Providers would meet the same limit, but some only later, and with errors that do not
// name it.
func newSlab() (*slab, error) {
	memory, err := unix.Mmap(-1, 0, slabSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, errors.Wrap(err, "mapping buffers")
	}
	s := &slab{memory: memory}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // or a fork could move the pages from under the adapter
	if err := unix.Mlock(memory); err != nil {
		s.unmap()
		return nil, lockedLimit(err)
	}
	for i := range largeBuffers + smallBuffers {
		s.free(s.slot(-1 - i))
	}
	return s, nil
}

func lockedLimit(cause error) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return errors.Wrap(cause, "cannot register memory")
	}
	return errors.Wrapf(cause, "cannot register %d KiB of memory; the limit on locked memory (ulimit -l) is %d KiB",
		slabSize>>10, limit.Cur>>10)
}

func (s *slab) unmap() { _ = unix.Munmap(s.memory) }

func (s *slab) slot(id int) transport.Slot {
	i := -1 - id
	offset := min(i, largeBuffers)*largeStride + max(i-largeBuffers, 0)*smallStride
	return transport.Slot{Addr: unsafe.Pointer(&s.memory[offset+contextSize+prefixSize]), ID: id}
}

func registered(slot transport.Slot) bool { return slot.ID < 0 }

func contextOf(slot transport.Slot) uintptr {
	return uintptr(slot.Addr) - uintptr(contextSize+prefixSize)
}

// owner finds the buffer of a completion's context.
func (s *slab) owner(context unsafe.Pointer) (transport.Slot, bool) {
	offset := uintptr(context) - uintptr(unsafe.Pointer(&s.memory[0]))
	if offset >= uintptr(slabSize) {
		return transport.Slot{}, false
	}
	large := min(int(offset)/largeStride, largeBuffers)
	return s.slot(-1 - large - (int(offset)-large*largeStride)/smallStride), true
}

// take returns a buffer for n bytes, unless that would leave fewer than spare.
func (s *slab) take(n, spare int) (transport.Slot, bool) {
	freeIDs := &s.large
	if n <= smallPayload {
		freeIDs = &s.small
	}
	last := len(*freeIDs) - 1
	if last < spare {
		return transport.Slot{}, false
	}
	slot := s.slot((*freeIDs)[last])
	*freeIDs = (*freeIDs)[:last]
	return slot, true
}

// free takes any slot.
func (s *slab) free(slot transport.Slot) {
	switch {
	case !registered(slot):
		transport.FreeHeapSlot(slot)
	case -1-slot.ID < largeBuffers:
		s.large = append(s.large, slot.ID)
	default:
		s.small = append(s.small, slot.ID)
	}
}
