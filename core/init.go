package core

// This file has the ways to make a communicator that has no parent.

import (
	"cmp"
	"context"

	"goccl/core/internal/bootstrap"
	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/control/idstore"
	"goccl/core/internal/fault"
	"goccl/core/internal/launcher"
	"goccl/core/internal/member"
	"goccl/core/internal/mesh"
)

// Init makes this rank's end of a communicator, and returns when all size ranks have called it.
func Init(ctx context.Context, id UniqueID, rank, size int, cfg Config) (*Comm, error) {
	settings, err := cfg.settings()
	if err != nil {
		return nil, err
	}
	return realPlatform().init(ctx, id, rank, size, cfg, &settings, member.Lineage{})
}

// init is Init with the settings read. from is zero unless the rank comes from a communicator that grows.
func (p platform) init(ctx context.Context, id UniqueID, rank, size int, cfg Config, settings *config.Settings, from member.Lineage) (*Comm, error) {
	switch {
	case size < 1 || size > control.MaxRanks:
		return nil, fault.New(fault.InvalidArgument, "size %d is not from 1 to %d", size, control.MaxRanks)
	case rank < 0 || rank >= size:
		return nil, fault.New(fault.InvalidArgument, "rank %d is not from 0 to %d", rank, size-1)
	}
	s, err := newSpec(p, rank, size, cfg, settings)
	if err != nil {
		return nil, err
	}
	at, err := control.ID(id).Open(ctx, rank, *settings)
	if err != nil {
		return nil, err
	}
	defer at.Close()
	// Ranks of another job may turn up at a shared address by mistake. But a communicator that grows expects such newcomers.
	if control.ID(id).IsShared() && from == (member.Lineage{}) {
		at.Launch = launcher.Identity(config.Getenv, rank, size)
	}
	s.lineage = from
	if from.Served == (control.Served{}) {
		s.lineage.Served = at.Served
	}
	s.lineage.JobName = cmp.Or(from.JobName, control.ID(id).JobName(), config.Getenv("SLURM_JOB_NAME"))
	mesh.DescribeTopology(settings, rank, s.log)
	return s.join(ctx, at, settings)
}

// InitFromEnv is [Init] for a process that torchrun, mpirun or srun started. One that none did is the only rank.
//
// Ranks on several hosts need GOCCL_TOKEN. They meet at NCCL_COMM_ID, or else beside MASTER_PORT or on Slurm's first node.
func InitFromEnv(ctx context.Context, cfg Config) (c *Comm, err error) {
	settings, err := cfg.settings()
	if err != nil {
		return nil, err
	}
	err = bootstrap.FromLauncher(ctx, &settings, func(id control.ID, rank, size int) (err error) {
		c, err = realPlatform().init(ctx, UniqueID(id), rank, size, cfg, &settings, member.Lineage{})
		return err
	})
	return c, err
}

// Store is a key-value store that all ranks of a communicator share, such as torch's. One rank calls its methods one at a time, and not
// after [InitWithStore] has returned.
//
//	Set(key string, value []byte) error
//	Get(key string) ([]byte, error)              // only for keys that have been set
//	Add(key string, amount int64) (int64, error) // atomic; a counter starts at 0; returns the new value
type Store = idstore.Store

// MaxStoreValue is more than the length of any value that goccl puts in a [Store].
const MaxStoreValue = idstore.MaxValue

// InitWithStore is [Init] for ranks that find each other through a store. Someone who reads the store learns nothing with which to
// join. If the ranks have a GOCCL_TOKEN, neither can someone who writes to it.
//
// A store can serve one communicator after another, but not two at once: give each its own prefix.
func InitWithStore(ctx context.Context, store Store, rank, size int, cfg Config) (c *Comm, err error) {
	settings, err := cfg.settings()
	if err != nil {
		return nil, err
	}
	if err := checkRank(rank, size); err != nil {
		return nil, err
	}
	err = bootstrap.FromStore(ctx, store, rank, size, &settings, func(id control.ID, rank, size int) (err error) {
		c, err = realPlatform().init(ctx, UniqueID(id), rank, size, cfg, &settings, member.Lineage{})
		return err
	})
	return c, err
}

// ContactLength is the length of every contact.
const ContactLength = control.ContactLength

// NewContact returns ASCII text that holds this process's addresses and a new public key. It serves one call of [InitWithContacts] in
// this process. Unlike a [UniqueID] it is no secret.
func NewContact() (string, error) {
	settings, err := config.Load()
	if err != nil {
		return "", err
	}
	return control.NewContact(settings)
}

// InitWithContacts is [Init] for ranks that each made a contact, and were all given the same list of them, in the order of their ranks.
// Someone who reads the list cannot join. If the ranks have a GOCCL_TOKEN, neither can someone who changes it.
func InitWithContacts(ctx context.Context, contacts []string, rank int, cfg Config) (*Comm, error) {
	settings, err := cfg.settings()
	if err != nil {
		return nil, err
	}
	if err := checkRank(rank, len(contacts)); err != nil {
		return nil, err
	}
	s, err := newSpec(realPlatform(), rank, len(contacts), cfg, &settings)
	if err != nil {
		return nil, err
	}
	at, err := control.OpenContacts(ctx, contacts, rank, settings)
	if err != nil {
		return nil, err
	}
	defer at.Close()
	mesh.DescribeTopology(&settings, rank, s.log)
	return s.join(ctx, at, &settings)
}

func checkRank(rank, size int) error {
	if size > control.MaxRanks || rank < 0 || rank >= size {
		return fault.New(fault.InvalidArgument, "there is no rank %d in a communicator of %d ranks, which can have 1 to %d",
			rank, size, control.MaxRanks)
	}
	return nil
}
