package sched

import (
	"sync"

	"go.uber.org/zap"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/conn"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/gpu/rounds"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
)

var _ device.Executor = (*Comm)(nil)

// Options are the user's settings. Rank 0's apply, except that the tightest of all ranks' bounds on channels do.
type Options struct {
	config.Peers
	NoPXN    bool
	FlagBits int // that count tiles in a line's flag; 16 if zero. Tests take fewer, so that flags wrap around soon.
}

// Config is what an executor needs beside its Comm.
type Config struct {
	Options
	Connections *conn.Set
	Cluster     plan.Cluster
	Rules       plan.Rules
	Reducers    plan.Reducers
	Host        *host.Comm // for the one exchange at the start
}

// Comm is one rank's executor in one communicator.
type Comm struct {
	*device.Comm
	device.IdleClient
	config      Config
	connections *conn.Set
	tuning      *zap.Logger

	// The device's lock guards these.
	start     start
	terms     *terms // nil until the start is over
	decisions map[call.Signature]decision
	programs  map[programKey]*program
	requests  requests
	runs      device.Region // a kernels.Runs
	scratch   device.Region
	scratched int         // its bytes
	paced     rounds.Wake // of the call for which the host waits
	tail      cuda.Event  // while there are graphs, follows the last launch or replay
	last      cuda.Stream // of the last eager call

	// The call whose turn it is owns these, even after it has left its session.
	arguments arguments

	// mu nests inside Mu, and is never held across a driver call.
	mu sync.Mutex
	history
	status    *kernels.Status // nil before the start; a copy, once closed
	durations device.Pinned   // a kernels.Durations, if the ranks are on several hosts
	closed    bool
}

// New takes ControlBytes of the control block, or nil if there is none. It makes no driver call and touches none of that memory.
func New(comm *device.Comm, table []byte, config Config) *Comm {
	return &Comm{Comm: comm, config: config, connections: config.Connections, requests: requests{table: table}}
}

// Fit takes any collectives.
func (c *Comm) Fit(_ device.Placement, kind call.Kind) device.Fit {
	if call.PointToPoint(kind) {
		return device.Unfit
	}
	return device.Fits
}

func (c *Comm) Describe() (string, []zap.Field) {
	t := c.terms
	return conn.Description, []zap.Field{zap.Int("channels", t.most), zap.Stringer("slowest path", t.slowest),
		zap.Stringer("farthest peer", t.farthest), zap.Bool("LL128", t.wholeLines), zap.Bool("PXN", t.planner.Forwards)}
}

// Close ignores errors: they mean that the context is lost, and with it what was to be freed.
func (c *Comm) Close() {
	c.mu.Lock()
	last := new(kernels.Status)
	if c.status != nil {
		last.Ended.Store(c.status.Ended.Load())
		last.Finished.Store(c.status.Finished.Load())
	}
	c.status, c.closed = last, true
	c.mu.Unlock()
	if c.tail != 0 {
		_ = c.Device().DestroyEvent(c.tail)
	}
}
