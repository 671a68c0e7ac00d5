package bootstrap

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"

	"goccl/core/internal/backoff"
	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/launcher"
	"goccl/internal/clock"
	"goccl/internal/handshake"
)

// Join makes this rank's end of the communicator with the given id.
type Join func(id control.ID, rank, size int) error

// launches counts the calls of FromLauncher, so that a quick rank's next call cannot fetch the id of the last.
var launches atomic.Uint64

// FromLauncher takes the rank and the size from the launcher's variables. If those or NCCL_COMM_ID name an address, the ranks meet
// there. Otherwise they are on one host, and rank 0 offers the id on a Unix socket.
func FromLauncher(ctx context.Context, settings *config.Settings, join Join) error {
	place, err := launcher.Find(config.Getenv)
	if err != nil {
		return fault.New(fault.InvalidArgument, "%v", err)
	}
	socket := fmt.Sprintf("@goccl-launch-%.12x", sha256.Sum256(fmt.Append(nil, os.Geteuid(), " ", place.Job, " ", launches.Add(1))))
	var id control.ID
	switch address := cmp.Or(settings.Server, place.Address); {
	case place.Size == 1:
		id, err = control.NewID(*settings)
	case address != "":
		id, err = control.ServedID(address, "")
	case place.Job == "":
		err = fault.New(fault.InvalidUsage, "the ranks have no place to meet: set NCCL_COMM_ID to rank 0's host and a free port")
	case place.Rank != 0:
		id, err = fetchFromSocket(ctx, socket, settings)
	default:
		var listener *handshake.Listener
		if listener, err = handshake.ListenLocally(socket); err != nil {
			return fault.Wrap(fault.System, err, "cannot offer the unique id; is another process rank 0 too?")
		}
		defer listener.Close()
		id, err = control.NewID(*settings)
		go listener.Serve(func(conn *handshake.Conn) { _, _ = conn.Write(id[:]) }) // if that fails, the other end tries again
	}
	if err != nil {
		return err
	}
	return join(id, place.Rank, place.Size)
}

func fetchFromSocket(ctx context.Context, socket string, settings *config.Settings) (control.ID, error) {
	limited, cancel := clock.WithTimeout(ctx, settings.InitTimeout)
	defer cancel()
	var pace backoff.Backoff
	for {
		id, err := readID(limited, socket)
		switch {
		case err == nil:
			return id, nil
		case pace.Wait(limited):
		case ctx.Err() != nil:
			return id, fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting for rank 0")
		default:
			return id, fault.New(fault.Timeout, "rank 0 did not join within GOCCL_INIT_TIMEOUT, %v. If it is in another container, "+
				"set NCCL_COMM_ID.", settings.InitTimeout)
		}
	}
}

// readID makes one attempt. It takes an id only from a process of the same user.
func readID(ctx context.Context, socket string) (id control.ID, err error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return id, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := handshake.CheckUser(conn, os.Geteuid()); err != nil {
		return id, err
	}
	_, err = io.ReadFull(conn, id[:])
	return id, err
}
