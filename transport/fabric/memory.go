package fabric

import (
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/transport"
)

// All that the provider touches lies in a slab, whose regions are registered once. Frames are written and read there in place
// while it has buffers to spare. After that they take heap slots, and are copied at the last moment. The slab has one region,
// unless sends to silent peers have used up its buffers.
const (
	contextSize = 64 // scratch space for the provider, while it has the buffer

	smallPayload = 2 << 10
	largeSize    = prefixSize + transport.SlotSize

	smallBuffers    = 128
	largeBuffers    = 48
	regionBuffers   = smallBuffers + largeBuffers
	posted          = 16 // large buffers that wait for messages
	reservedBuffers = 8  // of each size, kept for copying heap slots at the last moment

	smallStride = contextSize + prefixSize + smallPayload
	largeStride = contextSize + largeSize
	regionSize  = largeBuffers*largeStride + smallBuffers*smallStride
)

// slab hands out buffers as slots. Buffer i has the ID -1-i, and in each region the large ones come first.
type slab struct {
	regions      [][]byte
	small, large []int // free IDs
}

// newRegion locks the memory itself. Providers would meet the same limit, but some only later, and with errors that do not
// name it.
func newRegion() ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, regionSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, errors.Wrap(err, "mapping buffers")
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // or a fork could move the pages from under the adapter
	if err := unix.Mlock(memory); err != nil {
		_ = unix.Munmap(memory)
		return nil, lockedLimit(err)
	}
	return memory, nil
}

func (s *slab) add(region []byte) {
	first := len(s.regions) * regionBuffers
	s.regions = append(s.regions, region)
	for i := range regionBuffers {
		s.free(s.slot(-1 - first - i))
	}
}

func lockedLimit(cause error) error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return errors.Wrap(cause, "cannot register memory")
	}
	return errors.Wrapf(cause, "cannot register %d KiB of memory; the limit on locked memory (ulimit -l) is %d KiB",
		regionSize>>10, limit.Cur>>10)
}

func (s *slab) unmap() {
	for _, region := range s.regions {
		_ = unix.Munmap(region)
	}
}

func regionOf(id int) int { return (-1 - id) / regionBuffers }

func isLarge(id int) bool { return (-1-id)%regionBuffers < largeBuffers }

func (s *slab) slot(id int) transport.Slot {
	i := (-1 - id) % regionBuffers
	offset := min(i, largeBuffers)*largeStride + max(i-largeBuffers, 0)*smallStride
	return transport.Slot{Addr: unsafe.Pointer(&s.regions[regionOf(id)][offset+contextSize+prefixSize]), ID: id}
}

func registered(slot transport.Slot) bool { return slot.ID < 0 }

func contextOf(slot transport.Slot) uintptr {
	return uintptr(slot.Addr) - uintptr(contextSize+prefixSize)
}

// owner finds the buffer of a completion's context.
func (s *slab) owner(context unsafe.Pointer) (transport.Slot, bool) {
	for i, region := range s.regions {
		if offset := uintptr(context) - uintptr(unsafe.Pointer(&region[0])); offset < uintptr(regionSize) {
			large := min(int(offset)/largeStride, largeBuffers)
			return s.slot(-1 - i*regionBuffers - large - (int(offset)-large*largeStride)/smallStride), true
		}
	}
	return transport.Slot{}, false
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
	case isLarge(slot.ID):
		s.large = append(s.large, slot.ID)
	default:
		s.small = append(s.small, slot.ID)
	}
}
