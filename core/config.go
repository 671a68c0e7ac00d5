package core

import (
	"time"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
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

	// HeartbeatTimeout is how long a rank may be silent; zero is 60 seconds. GOCCL_HEARTBEAT_TIMEOUT overrides it.
	HeartbeatTimeout time.Duration

	// Bounds on the thread blocks of a collective between GPUs; zero is none. NCCL_MIN_NCHANNELS and NCCL_MAX_NCHANNELS
	// override them.
	MinChannels, MaxChannels int
}

// InitLimit is the wait that InitTimeout and the settings come to, for a program that must first wait for its id.
func (cfg Config) InitLimit() (time.Duration, error) {
	settings, err := cfg.settings()
	return settings.InitTimeout, err
}

// settings reads them afresh, with the Config's InitTimeout and HeartbeatTimeout applied.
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
	}
	if cfg.HeartbeatTimeout < 0 {
		return settings, fault.New(fault.InvalidArgument, "the heartbeat timeout, %v, is negative", cfg.HeartbeatTimeout)
	}
	if cfg.HeartbeatTimeout > 0 && !settings.HeartbeatSet {
		settings.HeartbeatTimeout = cfg.HeartbeatTimeout
	}
	if cfg.InitTimeout > 0 && !settings.InitTimeoutSet {
		settings.InitTimeout = cfg.InitTimeout
	}
	return settings, nil
}
