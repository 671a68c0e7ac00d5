package host

// What passes from a suspended Comm to the one that resumes it.

import (
	"slices"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
)

// Mail is the small messages and the signals that have arrived, and that no call has asked for.
type Mail map[int]bundle // by rank

type bundle struct {
	letters       []letter
	signals       tally
	sent, matched uint64
}

type letter struct {
	header
	payload []byte
}

// Unmatched returns a call of any rank's that waits for one that has not been made, given all that has arrived here.
func (c *Comm) Unmatched() *call.Record {
	d := c.lookIn()
	defer d.leave()
	d.catchUp(c)
	for t := range c.wildcard.all {
		return &call.Record{Signature: t.Signature, Rank: c.Rank}
	}
	for rank := range c.channels {
		ch := &c.channels[rank]
		for _, stage := range []int{posted, awaiting} {
			for t := range ch.unmatched[stage].all {
				return &call.Record{Signature: t.Signature, Rank: c.Rank}
			}
		}
		for a := range ch.early.all {
			if a.header().frame == frameOffer {
				return &call.Record{Signature: a.header().signature(c), Rank: rank}
			}
		}
	}
	return nil
}

// Mail copies it. Nothing may be Unmatched.
func (c *Comm) Mail() Mail {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	mail := Mail{}
	for rank := range c.channels {
		ch := &c.channels[rank]
		b := bundle{signals: ch.signals.clone(), sent: ch.sent, matched: ch.matched}
		for a := range ch.early.all {
			b.letters = append(b.letters, letter{*a.header(), slices.Clone(unsafe.Slice((*byte)(a.Payload()), a.Len))})
		}
		if b.letters != nil || b.sent+b.matched > 0 {
			mail[rank] = b
		}
	}
	return mail
}

// Deliver must come before any rank knows the Comm's Name.
func (c *Comm) Deliver(mail Mail) {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	for rank, b := range mail {
		ch := &c.channels[rank]
		ch.signals, ch.sent, ch.matched = b.signals.clone(), b.sent, b.matched
		for _, l := range b.letters {
			a := new(arrival)
			*a.header(), a.Len, a.Slot.Addr = l.header, len(l.payload), unsafe.Pointer(unsafe.SliceData(l.payload))
			if a.Len <= len(a.Inline) {
				reduce.Copy(a.Payload(), a.Slot.Addr, a.Len)
			}
			ch.early.push(a)
		}
	}
}
