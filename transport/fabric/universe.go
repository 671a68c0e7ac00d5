package fabric

// The universe is how many peers libfabric prepares for. rxm gives its completion queue room for a full send queue and a full
// receive queue for each, and cannot open an endpoint if the adapter has no queue that long.

// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"math"
	"os"
	"unsafe"

	"github.com/pkg/errors"
)

// smallestUniverse leaves room for a job to grow, since a process cannot change its universe.
const smallestUniverse = 256

// queueSizes are those of one connection of rxm.
func queueSizes() (send, receive int) {
	const rxmDefault = 128
	return countFrom("FI_OFI_RXM_MSG_TX_SIZE", rxmDefault), countFrom("FI_OFI_RXM_MSG_RX_SIZE", rxmDefault)
}

// universeFor sizes the universe for a job, on adapters whose completion queues have at most so many entries.
func universeFor(ranks, longestQueue int) int {
	send, receive := queueSizes()
	return max(min(max(ranks, smallestUniverse), longestQueue/(send+receive)), 1)
}

// peersIn is how many connections verbs;ofi_rxm can have. Each reserves room for its receives, and sends share what is left.
func peersIn(universe int) int {
	send, receive := queueSizes()
	return (universe*(send+receive) - 1) / receive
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

// roomForLink returns an error if one more link in use could leave the provider unable to send.
func (n *Network) roomForLink() error {
	if n.mostPeers == 0 || n.linksInUse < n.mostPeers {
		return nil
	}
	return errors.Errorf("%v has room for %d peers; raise FI_UNIVERSE_SIZE from %d", n, n.mostPeers, library.universe)
}
