package core

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/hex"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/shared"
	"goccl/core/internal/host"
	"goccl/core/internal/launcher"
	"goccl/core/internal/logs"
	"goccl/internal/clock"
)

// Settings reads every setting but GOCCL_TOKEN, and returns its text by name. One that has no default may be empty.
func Settings() (map[string]string, error) {
	settings, err := config.Load()
	return settings.Texts, err
}

// Config is a communicator's options. The zero value is the usual choice.
type Config struct {
	Name    string        // shown in logs
	Timeout time.Duration // how long a call may wait; zero is no limit. GOCCL_TIMEOUT overrides it.

	// InitTimeout is how long to wait for the ranks to join; zero is 300 seconds. GOCCL_INIT_TIMEOUT overrides it.
	InitTimeout time.Duration

	// Bounds on the thread blocks of a collective between GPUs; zero is none. NCCL_MIN_NCHANNELS and NCCL_MAX_NCHANNELS
	// override them.
	MinChannels, MaxChannels int
}

// InitLimit is the wait that InitTimeout and the settings come to, for a program that must first wait for its id.
func (cfg Config) InitLimit() (time.Duration, error) {
	settings, err := cfg.settings()
	return settings.InitTimeout, err
}

func (cfg Config) settings() (config.Settings, error) {
	settings, err := config.Load()
	if err != nil {
		return settings, err
	}
	if err := settings.Sockets.Check(); err != nil { // before any wait, so that every rank names the cause at once
		return settings, fault.New(fault.InvalidUsage, "%v", err)
	}
	if cfg.InitTimeout < 0 {
		return settings, fault.New(fault.InvalidArgument, "the init timeout, %v, is negative", cfg.InitTimeout)
	} else if cfg.InitTimeout > 0 && !settings.InitTimeoutSet {
		settings.InitTimeout = cfg.InitTimeout
	}
	return settings, nil
}

// Init makes this rank's end of a communicator, and returns when all size ranks have called it.
func Init(ctx context.Context, id UniqueID, rank, size int, cfg Config) (*Comm, error) {
	settings, err := cfg.settings()
	if err != nil {
		return nil, err
	}
	return initWith(ctx, id, rank, size, cfg, settings, lineage{})
}

func initWith(ctx context.Context, id UniqueID, rank, size int, cfg Config, settings config.Settings, from lineage) (*Comm, error) {
	switch {
	case size < 1 || size > control.MaxRanks:
		return nil, fault.New(fault.InvalidArgument, "size %d is not from 1 to %d", size, control.MaxRanks)
	case rank < 0 || rank >= size:
		return nil, fault.New(fault.InvalidArgument, "rank %d is not from 0 to %d", rank, size-1)
	}
	c, err := newComm(rank, size, cfg, settings)
	if err != nil {
		return nil, err
	}
	meeting, err := control.ID(id).Open(ctx, rank, settings)
	if err != nil {
		return nil, err
	}
	defer meeting.Close()
	// A communicator that grows has a lineage, and its newcomers may well come from another job.
	if control.ID(id).IsShared() && from == (lineage{}) {
		meeting.Launch = launcher.Identity(config.Getenv, rank, size)
	}
	c.lineage = from
	if c.served == (control.Served{}) {
		c.served = meeting.Served
	}
	c.describeHost(&settings)
	if err := c.join(ctx, meeting, &settings); err != nil {
		return nil, err
	}
	return c, nil
}

func newComm(rank, size int, cfg Config, settings config.Settings) (*Comm, error) {
	if cfg.Timeout < 0 {
		return nil, fault.New(fault.InvalidArgument, "the timeout, %v, is negative", cfg.Timeout)
	}
	if cfg.MinChannels < 0 || cfg.MaxChannels < 0 {
		return nil, fault.New(fault.InvalidArgument, "a bound on the channels is negative")
	}
	if asked := strings.EqualFold(settings.Texts["NCCL_DEBUG"], "VERSION"); asked || settings.Debug > config.Warn {
		settings.Notes = append(slices.Clip(settings.Notes), config.Note{Warning: asked, Text: "this is goccl " + Version})
	}
	log := logs.New(settings)
	log = log.With(zap.Int("rank", rank))
	if cfg.Name != "" {
		quoted := strconv.Quote(cfg.Name) // a name must not break a line, or move the cursor
		log = log.With(zap.String("communicator", quoted[1:len(quoted)-1]))
	}
	c := &Comm{rank: rank, size: size, name: cfg.Name, dumpDir: settings.DumpDir, log: log, timeout: cfg.Timeout, stallWarning: settings.StallWarning,
		heartbeat: settings.HeartbeatTimeout, initTimeout: settings.InitTimeout, minChannels: cfg.MinChannels, maxChannels: cfg.MaxChannels}
	if settings.TimeoutSet {
		c.timeout = settings.Timeout
	}
	c.holdTimeout, c.registry = settings.HeartbeatTimeout, new(shared.Registry)
	c.windows = &windows{open: map[*Window]bool{}}
	c.life, c.end = context.WithCancelCause(context.Background())
	c.watchdog = watchdog{comm: c, kicks: make(chan struct{}, 1)}
	return c, nil
}

// successor is a communicator that will go on from a dormant one, once it has joined.
func (c *Comm) successor(settings config.Settings) (*Comm, error) {
	if !settings.InitTimeoutSet {
		settings.InitTimeout = c.initTimeout
	}
	next, err := newComm(c.rank, c.size, Config{Name: c.name, Timeout: c.timeout, MinChannels: c.minChannels, MaxChannels: c.maxChannels}, settings)
	if err == nil {
		next.lineage, next.windows, next.registry, next.mail = c.lineage, c.windows, c.registry, c.mail
		next.holdTimeout = c.holdTimeout
	}
	return next, err
}

// join frees what it has made if it fails.
func (c *Comm) join(ctx context.Context, meeting *control.Meeting, settings *config.Settings) (err error) {
	secret := meeting.Secret
	c.secretName = secret.Name()
	if c.endpoint, err = acquireEndpoint(c.secretName, settings, c.log); err != nil {
		return err
	}
	if !c.isPart {
		c.jobRank = int32(c.rank)
	}
	address := c.endpoint.Address()
	c.id, c.actor = hex.EncodeToString(c.secretName[:8]), cmp.Or(c.actor, actor(binary.LittleEndian.Uint64(address[:])))
	c.whole = cmp.Or(c.whole, c.id)
	c.host, c.relay = c.newHostComm(false, c.watchdog.arm), c.newHostComm(true, c.watchdog.arm)
	c.windows.moveTo(c.host)
	c.host.Deliver(c.mail)
	c.mail = nil
	c.dismiss = c.endpoint.admitRemote(secret)
	defer func() {
		if err != nil {
			c.close()
		}
	}()
	defer c.endpoint.Admit(secret, shared.BoardSize(c.size))()
	group, err := meeting.Join(ctx, control.Params{
		Rank: c.rank, Size: c.size, Card: c.ownCard(settings).encode(), Release: Version, Settings: *settings,
		Log: c.log, Handler: (*news)(c),
	})
	if err != nil {
		return err
	}
	c.group.Store(group)

	ctx, cancel := clock.WithTimeoutCause(ctx, settings.InitTimeout,
		fault.New(fault.Timeout, "no answer within GOCCL_INIT_TIMEOUT, %v", settings.InitTimeout))
	defer cancel()
	cards, err := c.readCards()
	if err == nil {
		err = c.connect(ctx, cards, secret, settings)
	}
	if err != nil {
		c.fail(err)
		return c.result(err)
	}
	c.connected.Store(true)
	c.enlist()
	if slices.ContainsFunc(c.nearby, func(rank int) bool { return c.links[rank].Dead() }) {
		noticeDeaths()
	}
	return nil
}

func (c *Comm) newHostComm(cuda bool, stalled func()) *host.Comm {
	return c.endpoint.engine.NewComm(host.Params{
		Rank: c.rank, Size: c.size, CUDA: cuda, Log: c.log, Failure: &c.failure,
		Failed: func() { fault.Go(c.logPanic, func() { c.spread(true) }) }, Stalled: stalled, Knock: c.knock,
	})
}
