package core

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"goccl/core/internal/config"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
	"goccl/internal/handshake"
	"goccl/transport/shm"
)

// Tests put a double of the driver here.
var newGPU, mayHaveGPU = shared.New, shared.Possible

// connectGPU chooses how CUDA memory moves: through the host path, or by a board if the ranks may share a GPU or
// reach each other's.
func (c *Comm) connectGPU(ctx context.Context, cards []card, planner *plan.Planner, secret handshake.Secret, settings *config.Settings) error {
	addresses, names, local := make([]shm.Address, c.size), make([]uint32, c.size), make([]bool, c.size)
	for rank, card := range cards {
		addresses[rank], names[rank], local[rank] = card.Address, card.RelayName, inThisProcess(card.Address)
	}
	p := shared.Params{
		Rank: c.rank, Size: c.size, Unmap: func() {}, Fail: c.fail, Err: c.failure.Err, Log: c.log,
		Local: func(rank int) bool { return local[rank] }, Carry: c.carry,
		HoldLimit: c.holdTimeout, Registry: c.registry, RegisterAll: settings.RegisterAll,
		Peers: sched.Options{Peers: settings.Peers, Level: settings.Routing.PeerLevel, Rules: cards[0].Rules}, TopologyFile: settings.TopologyFile,
		ViewsDiffer: slices.ContainsFunc(cards, func(other card) bool { return other.GPUView != cards[0].GPUView }),
	}
	p.Peers.MinChannels = cmp.Or(p.Peers.MinChannels, c.minChannels)
	p.Peers.MaxChannels = cmp.Or(p.Peers.MaxChannels, c.maxChannels)
	noP2P := slices.ContainsFunc(cards, func(c card) bool { return c.NoP2P })
	if !noP2P {
		p.RanksInARow, p.NoPXN = planner.RanksInARow(), settings.Routing.NoPXN
	}
	if !noP2P && slices.Max(planner.Hosts) == 0 && c.size <= shared.MaxBoardRanks &&
		slices.ContainsFunc(cards, func(c card) bool { return c.MayHaveGPU }) {
		board, err := c.shareBoard(ctx, addresses, secret)
		if err != nil {
			return err
		}
		p.Board, p.Unmap = board, board.Unmap
	}
	c.relay.Connect(c.links, names, planner)
	g := newGPU(p)
	c.oneSided.Store(c.newOneSided(g, planner, noP2P))
	c.gpu.Store(g)
	return nil
}

func (c *Comm) carry(leg *shared.Leg) error {
	c.relays.Store(true)
	task := &host.Task{Call: leg.Call, Length: leg.Length, Team: leg.Team, Meets: leg.Meets, Course: leg.Course}
	task.Bind(c.relay)
	return runTasks(task)
}

func runTasks(tasks ...*host.Task) error {
	_ = host.Run(context.Background(), tasks) // only its context could make it fail
	return tasks[len(tasks)-1].Err()          // a failure ends them all
}

// onHostPath reports whether calls on a kind of memory are run by one of the host.Comms, which path returns.
func (c *Comm) onHostPath(cuda bool) bool { return !cuda || c.relays.Load() }

func (c *Comm) path(cuda bool) *host.Comm {
	if cuda {
		return c.relay
	}
	return c.host
}

// shareBoard gives all ranks the memory in which they arrange CUDA calls. It is made now so that the first such call
// need not wait for another rank.
func (c *Comm) shareBoard(ctx context.Context, all []shm.Address, secret handshake.Secret) (board shm.Memory, err error) {
	if c.rank != 0 {
		err = c.withRank(ctx, 0, func(ctx context.Context) (err error) {
			board, err = c.endpoint.AwaitBoard(ctx, secret)
			return err
		})
		return board, err
	}
	board, culprit, err := c.endpoint.ShareBoard(ctx, all, secret, shared.BoardSize(c.size))
	if err != nil {
		return nil, c.cannotShare(max(culprit, 0), err)
	}
	return board, nil
}

// gpuView is equal for processes that see the same GPUs. A container or a cgroup hides some, and so may a variable, which
// has no choice to make if there is only one.
func gpuView() uint64 {
	if !mayHaveGPU() {
		return 0
	}
	files, _ := filepath.Glob("/dev/nvidia[0-9]*")
	view := slices.DeleteFunc(files, func(path string) bool { return unix.Access(path, unix.R_OK|unix.W_OK) != nil })
	if visible := config.Getenv("CUDA_VISIBLE_DEVICES"); len(view) != 1 || strings.Contains(visible, "MIG") {
		view = append(view, visible)
	}
	sum := sha256.Sum256([]byte(strings.Join(view, " ")))
	return binary.LittleEndian.Uint64(sum[:])
}
