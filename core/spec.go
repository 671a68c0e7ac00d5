package core

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu"
	"goccl/core/internal/host"
	"goccl/core/internal/logs"
	"goccl/core/internal/member"
	"goccl/core/internal/mesh"
)

// platform is what a communicator runs on. Those derived from it inherit that.
type platform struct {
	machine *mesh.Machine
	gpus    *gpu.Process
}

func realPlatform() platform { return platform{mesh.ThisMachine, gpu.ThisProcess} }

// spec is everything that one rank's Comm is made from, apart from its rendezvous and its settings.
type spec struct {
	platform
	rank, size int
	config     Config // with its timeouts as the settings leave them
	log        *zap.Logger
	lineage    member.Lineage

	// These pass from a suspended communicator to the one that resumes it.
	holdTimeout time.Duration
	windows     *windows
	registry    *gpu.Registry
	unexpected  host.Unexpected // messages that had arrived before their receives
}

// newSpec checks a Config, and starts the communicator's log.
func newSpec(on platform, rank, size int, cfg Config, settings *config.Settings) (spec, error) {
	if cfg.Timeout < 0 {
		return spec{}, fault.New(fault.InvalidArgument, "the timeout, %v, is negative", cfg.Timeout)
	}
	if cfg.MinChannels < 0 || cfg.MaxChannels < 0 {
		return spec{}, fault.New(fault.InvalidArgument, "a bound on the channels is negative")
	}
	cfg.InitTimeout = settings.InitTimeout
	if settings.TimeoutSet {
		cfg.Timeout = settings.Timeout
	}
	return spec{
		platform: on, rank: rank, size: size, config: cfg, log: newLog(*settings, rank, cfg.Name),
		holdTimeout: settings.HeartbeatTimeout, windows: &windows{open: map[*Window]bool{}}, registry: new(gpu.Registry),
	}, nil
}

// successorSpec is for the communicator that goes on from a suspended one.
func (c *Comm) successorSpec(settings config.Settings) (spec, error) {
	old := &c.spec
	if !settings.InitTimeoutSet {
		settings.InitTimeout = old.config.InitTimeout
	}
	if !settings.HeartbeatSet && old.config.HeartbeatTimeout > 0 {
		settings.HeartbeatTimeout = old.config.HeartbeatTimeout
	}
	next, err := newSpec(old.platform, old.rank, old.size, old.config, &settings)
	next.lineage, next.holdTimeout = c.members.Lineage, old.holdTimeout
	next.windows, next.registry, next.unexpected = old.windows, old.registry, old.unexpected
	return next, err
}

func newLog(settings config.Settings, rank int, name string) *zap.Logger {
	if asked := strings.EqualFold(settings.Texts["NCCL_DEBUG"], "VERSION"); asked || settings.Debug > config.Warn {
		settings.Notes = append(slices.Clip(settings.Notes), config.Note{Warning: asked, Text: "this is goccl " + Version})
	}
	log := logs.New(settings).With(zap.Int("rank", rank))
	if name == "" {
		return log
	}
	quoted := strconv.Quote(name) // a name must not break a line, or move the cursor
	return log.With(zap.String("communicator", quoted[1:len(quoted)-1]))
}
