package shared

import "goccl/core/internal/call"

// Unreceived returns a send from rank with the tag that is posted on the board and has met no receive. It makes no driver call.
func (c *Comm) Unreceived(rank int, tag int32) (call.Record, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.params.Board == nil || c.freed || c.closed {
		return call.Record{}, false
	}
	p := c.board.pair(rank, c.params.Rank)
	if !p.locked.CompareAndSwap(0, 1) { // a message is being posted, so this pair is not stuck
		return call.Record{}, false
	}
	defer p.locked.Store(0)
	for n := p.head; n != 0; n = c.board.entry(n).next {
		if e := c.board.entry(n); e.Kind == call.Send && e.Tag == tag {
			return e.Record, true
		}
	}
	return call.Record{}, false
}
