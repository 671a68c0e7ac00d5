package transport

import (
	"math/bits"
	"sync"
	"unsafe"
)

// Headroom is how many bytes before a heap slot are its link's to use. It keeps the payload on a cache line.
const Headroom = 64

const smallestClass = 10

// heapSlots pools free slots by the base-2 logarithm of their size, which is also their ID.
var heapSlots [bits.UintSize]sync.Pool

// NewHeapSlot returns a slot for a link that has no memory of its own. Its ID is above zero.
func NewHeapSlot(n int) Slot {
	class := max(bits.Len(uint(max(n, 1)-1)), smallestClass)
	payload, _ := heapSlots[class].Get().(*byte)
	if payload == nil {
		payload = &make([]byte, Headroom+1<<class)[Headroom]
	}
	return Slot{Addr: unsafe.Pointer(payload), ID: class}
}

// FreeHeapSlot takes back such a slot. It ignores the zero Slot.
func FreeHeapSlot(s Slot) {
	if s.ID > 0 {
		heapSlots[s.ID].Put((*byte)(s.Addr))
	}
}
