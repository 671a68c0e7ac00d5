package core

import "context"

// FailedRanks lists the ranks that have exited, left or stopped answering. All the others must call it, and they get the same list,
// even if more die meanwhile; those may then be left for the next call. It works after the communicator has failed. If a rank has
// exited, or this one has revoked the communicator, it fails that on every rank, so that no survivor stays blocked in a call. A rank that
// was given up on, and has come back, finds itself in the list.
//
// Ranks that are only silent may be going on behind a network split. So the survivors must outnumber them, or be as many and include
// the lowest rank. Otherwise FailedRanks returns [ErrRankLost], saying that this rank is not in the majority. Ranks that were seen to
// exit or leave count for neither side.
func (c *Comm) FailedRanks(ctx context.Context) ([]int, error) { return c.voter.FailedRanks(ctx, true) }

// FailedRanksWithoutQuorum is [Comm.FailedRanks] for a program that goes on however few the survivors are. Until the next call of
// FailedRanks, [Comm.Shrink] needs no majority either. After a network split both sides can then go on.
func (c *Comm) FailedRanksWithoutQuorum(ctx context.Context) ([]int, error) {
	return c.voter.FailedRanks(ctx, false)
}

// Shrink makes a communicator of all but some ranks, in their present order. Only those that stay call it. Either all of them get one
// or, as when another dies meanwhile, none does; they can then call [Comm.FailedRanks] and try again.
//
// It keeps the majority rule of FailedRanks, wherever the list came from. Excluded ranks that still answer are no obstacle.
func (c *Comm) Shrink(ctx context.Context, excluded []int, cfg Config) (*Comm, error) {
	staying, err := c.voter.Staying(excluded)
	if err != nil {
		return nil, err
	}
	c.ReleaseStreams()
	var child *Comm
	err = c.voter.Shrink(ctx, staying, func(ctx context.Context) (err error) {
		child, err = c.joinSubgroup(ctx, staying, cfg, c.members.ForChild())
		return err
	})
	if err == nil {
		return child, nil
	}
	if child != nil {
		child.Abort()
		_ = child.Destroy() // the abort is its error
	}
	return nil, err
}
