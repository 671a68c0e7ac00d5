package core

import (
	"context"
	"crypto/sha256"
	"sync"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/control/idstore"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// Store is a key-value store that all ranks of a communicator share, such as torch's. One rank calls its methods one at a
// time, and not after [InitWithStore] has returned.
//
//	Set(key string, value []byte) error
//	Get(key string) ([]byte, error)              // only for keys that have been set
//	Add(key string, amount int64) (int64, error) // atomic; a counter starts at 0; returns the new value
type Store = idstore.Store

// MaxStoreValue is more than the length of any value that goccl puts in a [Store].
const MaxStoreValue = idstore.MaxValue

// InitWithStore is [Init] for ranks that find each other through a store. Someone who reads the store learns nothing with
// which to join. If the ranks have a GOCCL_TOKEN, neither can someone who writes to it.
//
// A store can serve one communicator after another, but not two at once: give each its own prefix.
func InitWithStore(ctx context.Context, store Store, rank, size int, cfg Config) (*Comm, error) {
	settings, err := cfg.settings()
	if err != nil {
		return nil, err
	}
	if err := checkRank(rank, size); err != nil {
		return nil, err
	}
	if rank == 0 {
		return initAndShareID(ctx, store, size, cfg, settings)
	}
	id, err := fetchFromStore(ctx, store, &settings)
	if err != nil {
		return nil, err
	}
	c, err := initWith(ctx, id, rank, size, cfg, settings, lineage{})
	if !errors.Is(err, fault.InvalidUsage) { // a rank that was refused for its token may try the same id with another
		spentIDs.Store(fingerprint(id), nil)
	}
	return c, err
}

func checkRank(rank, size int) error {
	if size > control.MaxRanks || rank < 0 || rank >= size {
		return fault.New(fault.InvalidArgument, "there is no rank %d in a communicator of %d ranks, which can have 1 to %d",
			rank, size, control.MaxRanks)
	}
	return nil
}

// initAndShareID is rank 0's part. It gives a new id to every rank that asks, for as long as it is joining.
func initAndShareID(ctx context.Context, store Store, size int, cfg Config, settings config.Settings) (*Comm, error) {
	var server *idstore.Server
	if size > 1 {
		var err error
		if server, err = idstore.NewServer(store); err != nil {
			return nil, err
		}
	}
	id, err := control.NewID(settings) // not NCCL_COMM_ID's, since many communicators cannot share its one address
	if err != nil {
		return nil, err
	}
	defer spentIDs.Store(fingerprint(UniqueID(id)), nil)
	if server == nil {
		return initWith(ctx, UniqueID(id), 0, size, cfg, settings, lineage{})
	}

	serving, stop := context.WithCancel(ctx)
	defer stop()
	served := make(chan error, 1)
	fault.Go(func(err error) { served <- err }, func() { served <- server.Serve(serving, id[:]) })
	c, err := initWith(ctx, UniqueID(id), 0, size, cfg, settings, lineage{})
	stop()
	// A store that fails does no harm once every rank has the id. If joining has failed too, it is the better explanation.
	storeErr := <-served
	if err != nil && storeErr != nil {
		return nil, storeErr
	}
	return c, err
}

// spentIDs holds the fingerprints of the ids that this process has had through a store. A rank that is quick to make a
// communicator again can be answered by a rank 0 that is still finishing the last one, and must then ask again.
var spentIDs sync.Map

func fingerprint(id UniqueID) [16]byte {
	sum := sha256.Sum256(id[:])
	return [16]byte(sum[:])
}

func fetchFromStore(ctx context.Context, store Store, settings *config.Settings) (UniqueID, error) {
	limited, cancel := clock.WithTimeout(ctx, settings.InitTimeout)
	defer cancel()
	for pace := newBackoff(); ; pace.wait(limited) {
		data, err := idstore.Fetch(limited, store)
		switch {
		case ctx.Err() != nil:
			return UniqueID{}, fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting for rank 0")
		case limited.Err() != nil:
			return UniqueID{}, fault.New(fault.Timeout, "rank 0 did not join within %g s. Check that it was started.",
				settings.InitTimeout.Seconds())
		case err != nil:
			return UniqueID{}, err
		case len(data) != len(UniqueID{}):
			return UniqueID{}, fault.New(fault.System, "the answer in the store is not a unique id; something else has written there")
		}
		if _, spent := spentIDs.Load(fingerprint(UniqueID(data))); !spent {
			return UniqueID(data), nil
		}
	}
}
