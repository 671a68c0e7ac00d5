package core

import (
	"slices"

	"goccl/core/internal/control"
)

// actor identifies one participant across all of its communicators, in each of which it has another rank. It is nearly
// always a process. Ranks that are threads of one process have an actor each, which the communicators derived from theirs
// inherit.
type actor uint64

// lineage is what a communicator inherits from its parent.
type lineage struct {
	actor  actor
	job    string // the id of the first ancestor
	served control.Served

	// A communicator that is not a part of another numbers the job's ranks. Shrinking or growing that numbers them anew.
	isPart  bool
	jobRank int32
	whole   string // names the communicator that gave those numbers, and lasts through a checkpoint
}

// inherited is the lineage for a new communicator. One that numbers the job's ranks anew gets a new name when it joins.
func (l lineage) inherited() lineage {
	if !l.isPart {
		l.whole = ""
	}
	return l
}

// wholeOf returns the communicator of which c is a part. It returns nil if there is none, or if this rank has left that one.
func (c *Comm) wholeOf() *Comm {
	if !c.isPart {
		return nil
	}
	for _, other := range c.family() {
		if !other.isPart && other.whole == c.whole && !other.left.Load() {
			return other
		}
	}
	return nil
}

// partOf is the lineage of a subgroup.
func (c *Comm) partOf(ranks []int) lineage {
	l := c.lineage
	l.isPart = l.isPart || len(ranks) < c.size || !slices.IsSorted(ranks)
	return l
}
