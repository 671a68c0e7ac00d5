package core

import (
	"context"
	"encoding/binary"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu"
	"goccl/core/internal/host"
	"goccl/core/internal/logs"
	"goccl/internal/handshake"
	"goccl/transport/shm"
)

// maxRanks is the limit on one host, where every pair of ranks has a link.
const maxRanks = 1024

// UniqueID names a communicator that is about to form. It holds a secret: whoever has it can join.
type UniqueID [128]byte

// NewUniqueID makes an id for one communicator. This process serves the ranks' rendezvous, and must live until they
// have all called [Init].
func NewUniqueID() (UniqueID, error) {
	settings, err := config.Load()
	if err != nil {
		return UniqueID{}, err
	}
	id, err := control.NewID(settings)
	return UniqueID(id), err
}

// Config is a communicator's options. The zero value is the usual choice.
type Config struct {
	Name    string        // shown in logs
	Timeout time.Duration // how long a call may wait; zero is no limit. GOCCL_TIMEOUT overrides it.
}

// card is what a rank tells the others at the rendezvous.
type card struct {
	Protocol uint32
	Address  shm.Address
	Name     uint32
	Ring     bool
}

// Init makes this rank's end of a communicator, and returns when all size ranks have called it.
func Init(ctx context.Context, id UniqueID, rank, size int, cfg Config) (*Comm, error) {
	switch {
	case size < 1 || size > maxRanks:
		return nil, fault.New(fault.InvalidArgument, "size %d is not from 1 to %d", size, maxRanks)
	case rank < 0 || rank >= size:
		return nil, fault.New(fault.InvalidArgument, "rank %d is not from 0 to %d", rank, size-1)
	case cfg.Timeout < 0:
		return nil, fault.New(fault.InvalidArgument, "the timeout, %v, is negative", cfg.Timeout)
	}
	if err := control.ID(id).Check(); err != nil {
		return nil, err
	}
	settings, err := config.Load()
	if err != nil {
		return nil, err
	}
	c, err := newComm(rank, size, cfg, settings)
	if err != nil {
		return nil, err
	}
	secret := control.ID(id).Secret()
	c.secretName = secret.Name()
	if c.endpoint, err = acquireEndpoint(c.secretName); err != nil {
		return nil, err
	}
	c.host = c.endpoint.engine.NewComm(host.Params{
		Rank: rank, Size: size, Ring: wantsRing(settings.Algo, c.log), Log: c.log, Failure: &c.failure,
		Failed: func() { fault.Go(c.logPanic, func() { c.spread(true) }) }, Stalled: c.watchdog.arm,
	})
	if err := c.join(ctx, control.ID(id), settings); err != nil {
		c.close()
		return nil, err
	}
	c.log.Named("INIT").Info("connected through shared memory", zap.Int("ranks", size))
	return c, nil
}

func newComm(rank, size int, cfg Config, settings config.Settings) (*Comm, error) {
	log, err := logs.New(settings)
	if err != nil {
		return nil, err
	}
	if log = log.With(zap.Int("rank", rank)); cfg.Name != "" {
		log = log.With(zap.String("communicator", cfg.Name))
	}
	c := &Comm{rank: rank, size: size, log: log, timeout: cfg.Timeout, stallWarning: settings.StallWarning}
	if settings.TimeoutSet {
		c.timeout = settings.Timeout
	}
	c.life, c.end = context.WithCancelCause(context.Background())
	c.watchdog = watchdog{comm: c, kicks: make(chan struct{}, 1)}
	return c, nil
}

// wantsRing reads NCCL_ALGO. A ring changes the order of reduction, so it runs only if nothing else is allowed.
func wantsRing(algo config.Algo, log *zap.Logger) bool {
	if algo.Allows("allreduce", "direct") {
		return false
	}
	ring := algo.Allows("allreduce", "ring")
	if !ring {
		log.Named("TUNING").Info("NCCL_ALGO allows no all-reduce algorithm that goccl has; using direct")
	}
	return ring
}

func (c *Comm) join(ctx context.Context, id control.ID, settings config.Settings) error {
	defer c.endpoint.Admit(id.Secret(), gpu.BoardSize(c.size))()
	own := card{Protocol: host.Protocol, Address: c.endpoint.Address(), Name: c.host.Name(), Ring: c.host.Ring}
	encoded, err := binary.Append(nil, binary.LittleEndian, own)
	if err != nil {
		return fault.From(err)
	}
	group, err := control.Join(ctx, id, control.Params{
		Rank: c.rank, Size: c.size, Card: encoded, Release: Version, Settings: settings, Log: c.log,
		Handler: (*news)(c),
	})
	if err != nil {
		return err
	}
	c.group.Store(group)

	ctx, cancel := context.WithTimeoutCause(ctx, settings.InitTimeout,
		fault.New(fault.Timeout, "no answer within GOCCL_INIT_TIMEOUT, %v", settings.InitTimeout))
	defer cancel()
	cards, err := c.readCards()
	if err == nil {
		err = c.connect(ctx, cards, id.Secret())
	}
	if err != nil {
		c.fail(err)
		return c.result(err)
	}
	return nil
}

// readCards checks that the ranks can work together. It compares with rank 0, so that all report the same.
func (c *Comm) readCards() ([]card, error) {
	group, cards := c.group.Load(), make([]card, c.size)
	for rank := range cards {
		member := group.Member(rank)
		_, err := binary.Decode(member.Card, binary.LittleEndian, &cards[rank])
		switch {
		case err != nil || cards[rank].Protocol != host.Protocol:
			return nil, fault.New(fault.Mismatch, "%s and %s run versions of goccl that cannot talk to each other",
				c.describe(c.rank), c.describe(rank))
		case cards[rank].Ring != cards[0].Ring:
			return nil, fault.New(fault.Mismatch, "rank 0 and rank %d have different values of NCCL_ALGO", rank)
		case member.HostID != group.Member(0).HostID:
			return nil, fault.New(fault.InvalidUsage, "%s and %s are on different hosts, or have different values of "+
				"NCCL_HOSTID; this release runs on one host only", c.describe(0), c.describe(rank))
		}
	}
	return cards, nil
}

func (c *Comm) connect(ctx context.Context, cards []card, secret handshake.Secret) error {
	addresses, names, local := make([]shm.Address, c.size), make([]uint32, c.size), make([]bool, c.size)
	for rank, card := range cards {
		addresses[rank], names[rank], local[rank] = card.Address, card.Name, inThisProcess(card.Address)
		if err := c.withRank(ctx, rank, func(ctx context.Context) error {
			link, err := c.endpoint.Connect(ctx, card.Address, secret)
			if err == nil {
				c.links = append(c.links, link)
			}
			return err
		}); err != nil {
			return err
		}
	}
	c.host.Connect(c.links, names)

	board, err := c.shareBoard(ctx, addresses, secret)
	if err != nil {
		return err
	}
	c.gpu.Store(gpu.New(gpu.Params{
		Rank: c.rank, Size: c.size, Board: board, Unmap: board.Unmap, Fail: c.fail, Err: c.failure.Err, Log: c.log,
		Local: func(rank int) bool { return local[rank] },
	}))
	return nil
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
	board, culprit, err := c.endpoint.ShareBoard(ctx, all, secret, gpu.BoardSize(c.size))
	if err != nil {
		return nil, c.cannotShare(max(culprit, 0), err)
	}
	return board, nil
}

// withRank runs a step of start-up that needs another rank, and ends it if that rank goes or the communicator fails.
func (c *Comm) withRank(ctx context.Context, rank int, step func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.life, func() { cancel(context.Cause(c.life)) })()
	defer c.departures.notify(rank, func() { cancel(fault.New(fault.RankLost, "it has gone")) })()
	if err := step(ctx); err != nil {
		return c.cannotShare(rank, err)
	}
	return nil
}

func (c *Comm) cannotShare(rank int, cause error) error {
	return fault.Wrap(fault.System, cause, "rank %d cannot share memory with %s", c.rank, c.describe(rank))
}
