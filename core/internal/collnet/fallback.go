package collnet

import (
	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
)

// sumAmongMembers stands in for the servers once none is left. The members take turns to be a tile's server, so each carries what it would
// in a direct all-reduce. Only Close ends a wait here; if a member has gone, the monitor fails the call.
func (c *Client) sumAmongMembers(input *frame) {
	c.summing.Add(1)
	fault.Go(c.Fail, func() {
		defer c.summing.Done()
		// Two windows of tags keep a tile apart from any other of its lane that can be under way on any member.
		tag := firstTileTag + int(input.Index%uint64(2*c.depth))*plan.MostLanes + int(input.Lane)
		if result, err := c.exchange(input, int(turnOf(input.position, c.depth)%uint64(len(c.ranks))), tag); err == nil {
			c.accept(result)
		}
	})
}

// exchange returns only once the other members' results have left, since the process may exit as soon as it has its own.
func (c *Client) exchange(input *frame, server, tag int) (*frame, error) {
	if server != c.own {
		if err := c.sendFrame(server, tag, input); err != nil {
			return nil, err
		}
		return c.receiveFrame(server, tag)
	}
	inputs := make([]*frame, len(c.ranks))
	inputs[c.own] = input
	err := c.withOthers(func(from int) (err error) {
		inputs[from], err = c.receiveFrame(from, tag)
		return err
	})
	if err != nil {
		return nil, err
	}
	answers := sum(inputs, int(c.Ranks))
	return answers[c.own], c.withOthers(func(to int) error { return c.sendFrame(to, tag, answers[to]) })
}
