package bootstrap

import (
	"context"
	"crypto/sha256"
	"sync"

	"github.com/pkg/errors"
	"golang.org/x/sync/errgroup"

	"goccl/core/internal/backoff"
	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/control/idstore"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

// FromStore passes the id through a store that all ranks share. It does not use the store after it has returned.
func FromStore(ctx context.Context, store idstore.Store, rank, size int, settings *config.Settings, join Join) error {
	if rank == 0 {
		return joinAndShareID(ctx, store, size, settings, join)
	}
	id, err := fetchFromStore(ctx, store, settings)
	if err != nil {
		return err
	}
	err = join(id, rank, size)
	if !errors.Is(err, fault.InvalidUsage) { // a rank that was refused for its token may try the same id with another
		usedIDs.Store(fingerprint(id), nil)
	}
	return err
}

// joinAndShareID is rank 0's part. It gives a new id to every rank that asks, for as long as it is joining.
func joinAndShareID(ctx context.Context, store idstore.Store, size int, settings *config.Settings, join Join) (err error) {
	var server *idstore.Server
	if size > 1 {
		if server, err = idstore.NewServer(store); err != nil {
			return err
		}
	}
	id, err := control.NewID(*settings) // not NCCL_COMM_ID's, since many communicators cannot share its one address
	if err != nil {
		return err
	}
	defer usedIDs.Store(fingerprint(id), nil)
	if server == nil {
		return join(id, 0, size)
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var serving errgroup.Group
	serving.Go(fault.Guard(func() error { return server.Serve(ctx, id[:]) }))
	err = join(id, 0, size)
	stop()
	// A store that fails does no harm once every rank has the id. If joining has failed too, it is the better explanation.
	storeErr := serving.Wait()
	if err != nil && storeErr != nil {
		return storeErr
	}
	return err
}

// usedIDs holds the fingerprints of the ids that this process has had through a store. A rank that is quick to make a communicator
// again can be answered by a rank 0 that is still finishing the last one, and must then ask again.
var usedIDs sync.Map

func fingerprint(id control.ID) [16]byte {
	sum := sha256.Sum256(id[:])
	return [16]byte(sum[:])
}

func fetchFromStore(ctx context.Context, store idstore.Store, settings *config.Settings) (id control.ID, err error) {
	limited, cancel := clock.WithTimeout(ctx, settings.InitTimeout)
	defer cancel()
	var pace backoff.Backoff
	for {
		data, err := idstore.Fetch(limited, store)
		switch {
		case ctx.Err() != nil:
			return id, fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting for rank 0")
		case limited.Err() != nil:
			return id, fault.New(fault.Timeout, "rank 0 did not join within %g s. Check that it was started.", settings.InitTimeout.Seconds())
		case err != nil:
			return id, err
		case len(data) != len(id):
			return id, fault.New(fault.System, "the answer in the store is not a unique id; something else has written there")
		}
		if _, used := usedIDs.Load(fingerprint(control.ID(data))); !used {
			return control.ID(data), nil
		}
		pace.Wait(limited)
	}
}
