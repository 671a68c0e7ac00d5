package fabric

// The universe is how many peers libfabric prepares for. rxm makes its completion queue longer for each, and cannot open an
// endpoint if the adapter has no queue that long.

// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"math"
	"os"
	"unsafe"
)

// universeFor sizes the universe for a job, on adapters whose completion queues have at most so many entries. More peers than
// that still work, since they share the receive queue, and the slab bounds the sends.
func universeFor(ranks, longestQueue int) int {
	const smallest = 16               // has room for a send from every buffer
	const perPeer, shared = 256, 4096 // the most entries that rxm takes by default
	return max(min(max(ranks, smallest), (longestQueue-shared)/perPeer), 1)
}

// longestQueue is the longest completion queue that every allowed adapter can make.
func (o *Options) longestQueue() int {
	allowed, _ := o.allowedAdapters() // choose reports the error
	longest := math.MaxInt32
	devices, _ := os.ReadDir("/sys/class/infiniband")
	for _, device := range devices {
		if o.NoRDMA || !allowed.Has(device.Name()) {
			continue
		}
		name := C.CString(device.Name())
		if entries := int(C.verbsLongestQueue(name)); entries > 0 {
			longest = min(longest, entries)
		}
		C.free(unsafe.Pointer(name))
	}
	return longest
}
