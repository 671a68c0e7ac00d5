package core

import (
	"cmp"
	"context"
	"encoding/binary"
	"slices"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
)

// The communicators made here do not depend on their parent, and may outlive it.

// NoColor as a rank's color leaves it out of every part of a [Comm.Split].
const NoColor = -1

// childSettings are read afresh, but a rank stays on its host.
func (c *Comm) childSettings(cfg Config) (config.Settings, error) {
	if c.closing.Load() {
		return config.Settings{}, errDestroyed
	} else if c.refusal.Load() == errPrepared && c.dormant.Load() {
		return config.Settings{}, errPrepared
	}
	settings, err := cfg.settings()
	settings.HostID = c.group.Load().Member(c.rank).HostID
	return settings, err
}

// Subgroup makes a communicator of some of this one's ranks, numbered in the order given. They must all call it with the
// same list; the others take no part, and may have died.
func (c *Comm) Subgroup(ctx context.Context, ranks []int, cfg Config) (*Comm, error) {
	return meet(ctx, c, &meeting{what: forming(ranks), ranks: ranks}, func(ctx context.Context) (*Comm, error) {
		return c.subgroup(ctx, ranks, cfg, c.partOf(ranks))
	})
}

func (c *Comm) subgroup(ctx context.Context, ranks []int, cfg Config, from lineage) (*Comm, error) {
	sorted := slices.Sorted(slices.Values(ranks))
	switch {
	case !slices.Contains(ranks, c.rank):
		return nil, fault.New(fault.InvalidArgument, "rank %d is not in the subgroup that it asks for", c.rank)
	case sorted[0] < 0 || sorted[len(sorted)-1] >= c.size || len(slices.Compact(sorted)) < len(ranks):
		return nil, fault.New(fault.InvalidArgument, "a subgroup's ranks must be from 0 to %d, and differ", c.size-1)
	}
	settings, err := c.childSettings(cfg)
	if err != nil {
		return nil, err
	}
	child, err := newComm(slices.Index(ranks, c.rank), len(ranks), cfg, settings)
	if err == nil {
		child.lineage = from.inherited()
		err = child.join(ctx, c.group.Load().Submeeting(ranks), &settings)
	}
	if err != nil {
		return nil, err
	}
	return child, nil
}

// Split makes a communicator for each color, whose ranks are in the order of their keys and then of their present
// numbers. Every rank must call it. One with NoColor gets nil.
func (c *Comm) Split(ctx context.Context, color, key int, cfg Config) (*Comm, error) {
	if color < NoColor {
		return nil, fault.New(fault.InvalidArgument, "color %d is negative, and is not NoColor", color)
	}
	type wish struct{ Color, Key int64 }
	note, _ := binary.Append(nil, binary.LittleEndian, wish{int64(color), int64(key)})
	notes, err := c.exchange(ctx, "split", note)
	if err != nil || color == NoColor {
		return nil, err
	}
	var ranks []int
	wishes := make([]wish, len(notes))
	for rank, note := range notes {
		if _, err := binary.Decode(note, binary.LittleEndian, &wishes[rank]); err == nil && wishes[rank].Color == int64(color) {
			ranks = append(ranks, rank)
		}
	}
	slices.SortStableFunc(ranks, func(a, b int) int { return cmp.Compare(wishes[a].Key, wishes[b].Key) })
	return c.Subgroup(ctx, ranks, cfg)
}

// Grow makes a larger communicator, in which this one's ranks keep their numbers. They must all call it, and at least one
// must give the id with which the newcomers call [Init].
func (c *Comm) Grow(ctx context.Context, id *UniqueID, size int, cfg Config) (*Comm, error) {
	if size <= c.size {
		return nil, fault.New(fault.InvalidArgument, "a communicator of %d ranks cannot grow to %d", c.size, size)
	}
	var note []byte
	if id != nil {
		note = id[:]
	}
	notes, err := c.exchange(ctx, "grow", note)
	if err != nil {
		return nil, err
	}
	giver := slices.IndexFunc(notes, func(note []byte) bool { return len(note) == len(UniqueID{}) })
	if giver < 0 {
		return nil, fault.New(fault.InvalidArgument, "no rank gave the id of the larger communicator")
	}
	settings, err := c.childSettings(cfg)
	if err != nil {
		return nil, err
	}
	return initWith(ctx, UniqueID(notes[giver]), c.rank, size, cfg, settings, c.inherited())
}

// exchange is confer for making another communicator: it works after this one has failed, and does not fail it.
func (c *Comm) exchange(ctx context.Context, purpose string, note []byte) ([][]byte, error) {
	settings, err := c.childSettings(Config{})
	if err != nil {
		return nil, err
	}
	return meet(ctx, c, &meeting{what: "a " + purpose, ranks: c.everyone()}, func(ctx context.Context) ([][]byte, error) {
		return c.group.Load().Exchange(ctx, purpose, note, settings.InitTimeout)
	})
}
