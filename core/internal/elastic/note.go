package elastic

import (
	"context"
	"encoding/binary"
	"time"

	"goccl/core/internal/fault"
)

// mostNewcomers is how many workers can join at one step.
const mostNewcomers = 16

// note is what a worker tells the others between two tasks.
type note struct {
	head
	held []byte // a bit for each shard of its step whose gradients it has
}

// head is the part of a note that has a fixed size.
type head struct {
	ID          uint64
	Step        int64 // how many steps its state has had
	Synced      bool  // that state is the job's. A newcomer's is not
	Prepared    bool  // it has the sum of all shards of that step
	Fingerprint uint64
	Unchecked   bool          // fingerprints are no longer compared, since some worker has given none
	Cost        time.Duration // of a shard; zero if unknown
	Leaving     bool

	Lease    leaseState
	Minority bool // since the job last had leave to go on, it has been the smaller side of a split
	Silent   bool // since then, it has lost a worker that may still be running

	Growth growthState

	// Only the first worker's count.
	Save       bool
	Rendezvous uint64
	Newcomers  [mostNewcomers]uint64 // zeros follow them
}

func (n *note) holds(shard int) bool { return n.held[shard/8]>>(shard%8)&1 == 1 }

// exchange returns each worker's note, which is that of its first rank.
func exchange(ctx context.Context, c Comm, own *note, ranksEach int) ([]note, error) {
	text, _ := binary.Append(nil, binary.LittleEndian, &own.head) // its size is fixed
	headLen := len(text)
	text = append(text, own.held...)
	all, err := c.AllGather(ctx, text)
	if err != nil {
		return nil, err
	}
	notes := make([]note, c.Size()/ranksEach)
	for i := range notes {
		theirs := all[i*ranksEach*len(text):][:len(text)]
		if _, err := binary.Decode(theirs, binary.LittleEndian, &notes[i].head); err != nil {
			return nil, fault.Wrap(fault.Internal, err, "the note of worker %d cannot be read", i)
		}
		notes[i].held = theirs[headLen:]
	}
	return notes, nil
}

func count(notes []note, is func(*note) bool) (n int) {
	for i := range notes {
		if is(&notes[i]) {
			n++
		}
	}
	return n
}

func some(notes []note, is func(*note) bool) bool  { return count(notes, is) > 0 }
func every(notes []note, is func(*note) bool) bool { return count(notes, is) == len(notes) }
