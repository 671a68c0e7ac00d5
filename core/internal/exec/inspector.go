package exec

import "goccl/core/internal/call"

// Inspector describes one rank's calls on one kind of memory. Nothing here is on the data path, and nothing waits for another rank
// or for a GPU.
type Inspector interface {
	// Waiting takes in all that has arrived, and appends the unfinished calls.
	Waiting(out []call.Waiting) []call.Waiting

	// Busy reports whether Waiting may grow with no further call, as it does when a CUDA graph is replayed.
	Busy() bool

	// History copies the journal of calls.
	History() call.History

	// Status describes this rank to a peer, with the collectives up to number seq.
	Status(peer int, seq uint64) Status

	// Unreceived returns a message from a rank, with the tag, for which this rank has made no receive.
	Unreceived(rank int, tag int32) (sent call.Record, found bool)

	// UsesLinks reports whether the calls travel over links or connections, so that a rank sees only what is sent to it. If not,
	// the methods below have nothing to say: the executor compares the ranks' calls by itself.
	UsesLinks() bool

	// Compare returns the first disagreement between another rank's status and this rank's calls.
	Compare(theirs *Status) error

	// Correspondents lists the ranks that have been given a message or a put.
	Correspondents() []int

	// TilesFrom counts the tiles of collectives that have ever come from a rank.
	TilesFrom(rank int) uint64
}

// Status is what a rank tells a peer about its calls on one kind of memory.
type Status struct {
	Issued uint64      // collectives made
	Last   call.Record // the latest call of any kind

	// These are zero unless the calls use links.
	Completed uint64        // collectives that have ended
	Recent    []call.Record // a few collectives, up to the one that was asked about
	Idle      bool          // every call has finished well
	Unmatched *call.Record  // the oldest send, receive or wait that its peer has not matched
	Tiles     uint64        // tiles sent to the peer
	Sent      uint64        // messages sent to the peer
	Queued    int           // messages for the peer that are not yet sent
	Arrived   uint64        // messages from the peer
	Matched   uint64        // those of them that have met their receive

	// A message on CUDA memory counts as sent or matched only when it is over, so the counts above may still grow.
	Messages      []call.Record // one for each kind and tag of those with the peer that are not over, or are in a graph
	PendingSends  bool          // there may be more messages than those, or puts or signals
	PendingOthers bool          // there are receives that are not yet known to be unmatched

	// Running is zero unless a kernel has waited long in a collective. Its high half then counts the collectives that have run, with
	// replays, and its low half has the low bits of that one's sequence number.
	Running uint64
}

// Inspectors covers all of a rank's calls in one communicator.
type Inspectors struct{ Host, CUDA Inspector }

// Of returns the inspector of one kind of memory.
func (in Inspectors) Of(cuda bool) Inspector {
	if cuda {
		return in.CUDA
	}
	return in.Host
}

// Waiting appends the unfinished calls on both kinds of memory.
func (in Inspectors) Waiting(out []call.Waiting) []call.Waiting {
	return in.CUDA.Waiting(in.Host.Waiting(out))
}

// Histories returns that of host memory, and then that of CUDA memory.
func (in Inspectors) Histories() [2]call.History {
	return [2]call.History{in.Host.History(), in.CUDA.History()}
}
