package message

import (
	"math/bits"

	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
)

// tagTable gives each tag that is in use, to or from one peer, an entry in the connection's tables.
type tagTable struct {
	inUse   map[int32]*tagUse
	entries [kernels.MaxTags / 64]uint64 // a bit for each that is taken
}

type tagUse struct {
	entry    int
	messages int

	lastEager, lastCaptured *message
}

func (t *tagTable) hasRoom(m *message) bool {
	return len(t.inUse) < kernels.MaxTags || t.inUse[m.Tag] != nil
}

// whyNeverRoom returns nil if the table has room for a message, or if waiting will help.
func (t *tagTable) whyNeverRoom(m *message) error {
	if t.hasRoom(m) {
		return nil
	}
	for _, use := range t.inUse {
		if use.lastEager != nil && use.lastEager.posted {
			return nil
		}
	}
	return fault.New(fault.InvalidUsage, "%v has one tag too many: a group, and a communicator's CUDA graphs, may use %d "+
		"different tags with one peer in each direction", m.Signature, kernels.MaxTags)
}

// add has a message follow the last one with its tag, unless the order of the streams sees to that.
func (t *tagTable) add(m *message) {
	use := t.inUse[m.Tag]
	if use == nil {
		use = &tagUse{entry: lowestClear(t.entries[:])} // The sender of a connection looks at the low ones first.
		t.inUse[m.Tag] = use
		t.entries[use.entry/64] |= 1 << (use.entry % 64)
	}
	use.messages++
	m.argument.Entry = uint16(use.entry)
	last := &use.lastEager
	if m.graph != nil {
		last = &use.lastCaptured
	}
	if earlier := *last; earlier != nil && !earlier.retired && earlier.graph == m.graph && (m.graph == nil || !earlier.joined) {
		m.argument.Earlier, m.argument.EarlierID = earlier.argument.State, earlier.argument.ID
	}
	*last = m
}

func (t *tagTable) remove(m *message) {
	use := t.inUse[m.Tag]
	use.messages--
	if use.lastEager == m {
		use.lastEager = nil
	}
	if use.messages == 0 {
		delete(t.inUse, m.Tag)
		t.entries[use.entry/64] &^= 1 << (use.entry % 64)
	}
}

// lowestClear returns the first bit of a set that is zero, or the number of its bits.
func lowestClear(set []uint64) int {
	for i, word := range set {
		if ^word != 0 {
			return 64*i + bits.TrailingZeros64(^word)
		}
	}
	return 64 * len(set)
}
