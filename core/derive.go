package core

// This file makes communicators from another. They do not depend on their parent, and may outlive it.

import (
	"context"
	"slices"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/core/internal/recovery"
)

// NoColor as a rank's color leaves it out of every part of a [Comm.Split].
const NoColor = -1

// childSettings are read afresh, but a rank stays on its host. It is an error if the rank can no longer reach the others.
func (c *Comm) childSettings(cfg Config) (config.Settings, error) {
	if c.members.Closing() {
		return config.Settings{}, fault.ErrDestroyed
	}
	if err := c.pause.AdmitChild(); err != nil {
		return config.Settings{}, err
	}
	settings, err := cfg.settings()
	settings.HostID = c.members.HostID(c.Rank())
	return settings, err
}

// Subgroup makes a communicator of some of this one's ranks, numbered in the order given. They must all call it with the same list; the
// others take no part, and may have died.
func (c *Comm) Subgroup(ctx context.Context, ranks []int, cfg Config) (child *Comm, err error) {
	err = c.members.Await(ctx, &member.Wait{What: member.Forming(ranks), Ranks: ranks}, func(ctx context.Context) (err error) {
		child, err = c.joinSubgroup(ctx, ranks, cfg, c.members.ForSubgroup(ranks))
		return err
	})
	return child, err
}

func (c *Comm) joinSubgroup(ctx context.Context, ranks []int, cfg Config, lineage member.Lineage) (*Comm, error) {
	sorted := slices.Sorted(slices.Values(ranks))
	switch {
	case !slices.Contains(ranks, c.Rank()):
		return nil, fault.New(fault.InvalidArgument, "rank %d is not in the subgroup that it asks for", c.Rank())
	case sorted[0] < 0 || sorted[len(sorted)-1] >= c.Size() || len(slices.Compact(sorted)) < len(ranks):
		return nil, fault.New(fault.InvalidArgument, "a subgroup's ranks must be from 0 to %d, and differ", c.Size()-1)
	}
	settings, err := c.childSettings(cfg)
	if err != nil {
		return nil, err
	}
	s, err := newSpec(c.spec.platform, slices.Index(ranks, c.Rank()), len(ranks), cfg, &settings)
	if err != nil {
		return nil, err
	}
	s.lineage = lineage
	return s.join(ctx, c.control.SubRendezvous(ranks), &settings)
}

// Split makes a communicator for each color, whose ranks are in the order of their keys and then of their present numbers. Every rank
// must call it. One with NoColor gets nil.
func (c *Comm) Split(ctx context.Context, color, key int, cfg Config) (*Comm, error) {
	if color < NoColor {
		return nil, fault.New(fault.InvalidArgument, "color %d is negative, and is not NoColor", color)
	}
	settings, err := c.childSettings(Config{})
	if err != nil {
		return nil, err
	}
	ranks, err := c.members.Split(ctx, color, key, settings.InitTimeout)
	if err != nil || color == NoColor {
		return nil, err
	}
	return c.Subgroup(ctx, ranks, cfg)
}

// Grow makes a larger communicator, in which this one's ranks keep their numbers. They must all call it, and at least one must give the
// id with which the newcomers call [Init].
func (c *Comm) Grow(ctx context.Context, id *UniqueID, size int, cfg Config) (*Comm, error) {
	if size <= c.Size() {
		return nil, fault.New(fault.InvalidArgument, "a communicator of %d ranks cannot grow to %d", c.Size(), size)
	}
	settings, err := c.childSettings(Config{})
	if err != nil {
		return nil, err
	}
	shared, err := recovery.ShareID(ctx, c.members, (*control.ID)(id), settings.InitTimeout)
	if err != nil {
		return nil, err
	}
	if settings, err = c.childSettings(cfg); err != nil {
		return nil, err
	}
	return c.spec.init(ctx, UniqueID(shared), c.Rank(), size, cfg, &settings, c.members.ForChild())
}
