package proxy

// A credit frame has a word for each lane: the tiles that the receiver has consumed. Then it has two words for each posted tag that has
// changed: its entry, and its new value.

import (
	"encoding/binary"

	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/host"
)

// returnCredit sends what the kernel has changed in a ring's credit. Unless eager is set, it waits until half of some lane is free.
func (p *Proxy) returnCredit(links host.RawLinks, rank int, r *ring, eager bool) {
	if r.ForMessages {
		r.due = r.credit.ProxyBell.Answer() != 0 || r.due
	} else {
		r.due = r.hasCredit(eager)
	}
	if !r.due {
		return
	}
	payload := p.payload[:0]
	for lane := range r.counts {
		payload = binary.LittleEndian.AppendUint32(payload, r.credit.Consumed[lane].Load())
	}
	// A receive takes its tag back before it frees a slot. The tags are read second, so that the sender sees that order too.
	for entry := range r.tagsInUse() {
		if tag := r.credit.Posted[entry].Load(); tag != r.posted[entry] {
			payload = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(payload, uint32(entry)), tag)
		}
	}
	p.payload = payload
	if _, sent := links.Send(rank, host.RawHeader{Bytes: [3]uint8{creditFrame, r.number}}, payload); !sent {
		p.progress.OwesCredit = p.progress.OwesCredit || r.ForMessages
		return
	}
	r.due, p.progress.Moved = false, true
	readCredit(payload, len(r.counts), func(entry int, tag uint32) { r.posted[entry] = tag }, func(lane int, count uint32) { r.returned[lane] = count })
}

func (r *ring) hasCredit(eager bool) bool {
	for lane, returned := range r.returned {
		if returned == r.counts[lane] {
			continue
		}
		if freed := int(r.credit.Consumed[lane].Load() - returned); freed >= r.Depth/2 || eager && freed > 0 {
			return true
		}
	}
	return false
}

// tagsInUse is how many entries to look at.
func (r *ring) tagsInUse() int {
	entries := 0
	if r.ForMessages && r.credit.ManyTags.Load() != 0 {
		entries = kernels.MaxTags
	} else if r.ForMessages {
		entries = kernels.FewTags
	}
	r.posted = append(r.posted, make([]uint32, entries-len(r.posted))...)
	return entries
}

// readCredit gives the tags first.
func readCredit(payload []byte, lanes int, posted, consumed func(index int, value uint32)) {
	word := func(i int) uint32 { return binary.LittleEndian.Uint32(payload[4*i:]) }
	for i := lanes; i < len(payload)/4; i += 2 {
		posted(int(word(i)), word(i+1))
	}
	for lane := range lanes {
		consumed(lane, word(lane))
	}
}

func (r *ring) acceptCredit(payload []byte) {
	posted := func(entry int, tag uint32) {
		if entry >= kernels.FewTags {
			r.credit.ManyTags.Store(1)
		}
		r.credit.Posted[entry].Store(tag)
	}
	readCredit(payload, len(r.counts), posted, func(lane int, count uint32) { r.credit.Consumed[lane].Store(count) })
}
