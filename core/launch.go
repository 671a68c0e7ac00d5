package core

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/launcher"
	"goccl/internal/clock"
	"goccl/internal/handshake"
)

// launches keeps a quick rank's next meeting apart from the last.
var launches atomic.Uint64

// InitFromEnv is [Init] for a process that torchrun, mpirun or srun started. One that none did is the only rank.
//
// Ranks on several hosts need GOCCL_TOKEN. They meet at NCCL_COMM_ID, or else beside MASTER_PORT or on Slurm's first node.
func InitFromEnv(ctx context.Context, cfg Config) (*Comm, error) {
	settings, err := cfg.settings()
	if err != nil {
		return nil, err
	}
	var id control.ID
	place, err := launcher.Find(config.Getenv)
	if err != nil {
		return nil, fault.New(fault.InvalidArgument, "%v", err)
	}
	socket := fmt.Sprintf("@goccl-launch-%.12x", sha256.Sum256(fmt.Append(nil, os.Geteuid(), " ", place.Job, " ", launches.Add(1))))
	switch address := cmp.Or(settings.Server, place.Address); {
	case place.Size == 1:
		id, err = control.NewID(settings)
	case address != "":
		id, err = control.ServedID(address, "")
	case place.Job == "":
		err = fault.New(fault.InvalidUsage, "the ranks have no place to meet: set NCCL_COMM_ID to rank 0's host and a free port")
	case place.Rank != 0:
		id, err = fetchID(ctx, socket, &settings)
	default:
		var gate *handshake.Gate
		if gate, err = handshake.ListenLocally(socket); err != nil {
			return nil, fault.Wrap(fault.System, err, "cannot offer the unique id; is another process rank 0 too?")
		}
		defer gate.Close()
		id, err = control.NewID(settings)
		go gate.Serve(func(v *handshake.Visitor) { _, _ = v.Write(id[:]) }) // if that fails, the other end tries again
	}
	if err != nil {
		return nil, err
	}
	return initWith(ctx, UniqueID(id), place.Rank, place.Size, cfg, settings, lineage{})
}

func fetchID(ctx context.Context, socket string, settings *config.Settings) (id control.ID, err error) {
	limited, cancel := clock.WithTimeout(ctx, settings.InitTimeout)
	defer cancel()
	for pace := newBackoff(); ; {
		if conn, err := new(net.Dialer).DialContext(limited, "unix", socket); err == nil {
			stop := context.AfterFunc(limited, func() { _ = conn.Close() })
			if err = handshake.CheckUser(conn, os.Geteuid()); err == nil {
				_, err = io.ReadFull(conn, id[:])
			}
			stop()
			_ = conn.Close()
			if err == nil {
				return id, nil
			}
		}
		if pace.wait(limited) {
			continue
		} else if ctx.Err() != nil {
			return id, fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting for rank 0")
		}
		return id, fault.New(fault.Timeout, "rank 0 did not join within GOCCL_INIT_TIMEOUT, %v. If it is in another container, "+
			"set NCCL_COMM_ID.", settings.InitTimeout)
	}
}
