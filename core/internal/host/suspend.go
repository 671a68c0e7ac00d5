package host

// This file carries unexpected messages and signals from a suspended Comm to the one that resumes it.

import (
	"slices"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
)

// Unexpected holds the small messages and the signals that have arrived before any call asked for them.
type Unexpected map[int]savedChannel // by rank

// savedChannel is what one channel keeps across a suspension.
type savedChannel struct {
	messages      []savedMessage
	signals       signalCounts
	sent, matched uint64
}

type savedMessage struct {
	header
	payload []byte
}

// Unmatched returns a call that waits for a matching call which has not been made, or nil. That is a send, a receive or a wait
// of this rank, or a peer's send whose offer has arrived.
func (c *Comm) Unmatched() *call.Record {
	d := c.enterPassively()
	defer d.leave()
	d.receiveAll(c)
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
		for a := range ch.unexpected.all {
			if a.header().frame == frameOffer {
				return &call.Record{Signature: a.header().signature(c), Rank: rank}
			}
		}
	}
	return nil
}

// SaveUnexpected copies the unexpected messages and signals. Unmatched must have returned nil.
func (c *Comm) SaveUnexpected() Unexpected {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	saved := Unexpected{}
	for rank := range c.channels {
		ch := &c.channels[rank]
		b := savedChannel{signals: ch.signals.clone(), sent: ch.sent, matched: ch.matched}
		for a := range ch.unexpected.all {
			b.messages = append(b.messages, savedMessage{*a.header(), slices.Clone(unsafe.Slice((*byte)(a.Payload()), a.Len))})
		}
		if b.messages != nil || b.sent+b.matched > 0 {
			saved[rank] = b
		}
	}
	return saved
}

// RestoreUnexpected gives a new Comm what another has saved. It must be called before any rank knows the Comm's Name.
func (c *Comm) RestoreUnexpected(saved Unexpected) {
	c.engine.lock()
	defer c.engine.mu.Unlock()
	for rank, b := range saved {
		ch := &c.channels[rank]
		ch.signals, ch.sent, ch.matched = b.signals.clone(), b.sent, b.matched
		for _, l := range b.messages {
			a := new(arrival)
			*a.header(), a.Len, a.Slot.Addr = l.header, len(l.payload), unsafe.Pointer(unsafe.SliceData(l.payload))
			if a.Len <= len(a.Inline) {
				reduce.Copy(a.Payload(), a.Slot.Addr, a.Len)
			}
			ch.unexpected.push(a)
		}
	}
}
