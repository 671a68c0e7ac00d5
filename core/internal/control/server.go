package control

import (
	"context"
	"crypto/rand"
	"net"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"goccl/core/internal/config"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
	"goccl/internal/handshake"
)

const (
	jobNameSize = 16

	// A server forgets a job that no rank has come to so long after its last reservation, and one that failed so long ago.
	reservedFor, failureKept = 30 * time.Second, 2 * time.Second
)

type jobName [jobNameSize]byte

// Server is a node that has no rank. It hosts the rendezvous of jobs whose ranks know its address and token.
type Server struct {
	node *node
	own  *job // the token's, which keeps the node running
}

// Stats is what a Server has done and is doing.
type Stats struct {
	WaitingJobs, WaitingRanks int
	Formed, Failed, Abandoned uint64
}

// serverState is a server's reservations. The node's lock guards it.
type serverState struct {
	key    handshake.Secret
	oneJob bool // it takes no more reservations once a job is decided
	open   map[jobName]*reservation
	byJob  map[*job]*reservation
	Stats

	watchers map[*watcher]bool
	leases   LeaseHandler
}

type reservation struct {
	name   jobName
	job    *job
	salt   []byte
	expiry *clock.Timer
}

// CheckExposure refuses an address beyond loopback that no token would guard.
func CheckExposure(address *net.TCPAddr, settings config.Settings) error {
	if settings.Token == "" && !address.IP.IsLoopback() {
		return fault.New(fault.InvalidUsage, "%v is not a loopback address, so anyone could join there; "+
			"set GOCCL_TOKEN to the same long random text for the server and every rank", address)
	}
	return nil
}

// Serve takes over l, whose connections must come from a handshake.Listener. With no token it admits only this user.
func Serve(l net.Listener, settings config.Settings) *Server { return serve(l, settings, false) }

func serve(l net.Listener, settings config.Settings, oneJob bool) *Server {
	key := TokenKey(settings.Token)
	s := &Server{node: newNode(options{TLS: settings.TLS}, settings.Token == "")}
	n := s.node
	n.serving = &serverState{key: key, oneJob: oneJob, watchers: map[*watcher]bool{},
		open: map[jobName]*reservation{}, byJob: map[*job]*reservation{}}
	s.own = n.job(key)
	s.own.joining++
	n.serve(l)
	return s
}

// Key is what its ranks prove.
func (s *Server) Key() handshake.Secret { return s.node.serving.key }

// Stats counts the server's jobs.
func (s *Server) Stats() (t Stats) {
	s.node.locked(func() {
		t = s.node.serving.Stats
		for j := range s.node.serving.byJob {
			if r := j.rendezvous; r.outcome == nil {
				t.WaitingJobs, t.WaitingRanks = t.WaitingJobs+1, t.WaitingRanks+len(r.claims)
			}
		}
	})
	return t
}

// Stop lets ranks that are being answered hear the answer. Those that still wait fail; running jobs do not need it.
func (s *Server) Stop() {
	n := s.node
	n.awaitAtMost(&s.own.changed, outcomeLimit, func() bool {
		for j := range n.serving.byJob {
			if r := j.rendezvous; r.outcome != nil && r.present > 0 {
				return false
			}
		}
		return true
	})
	n.locked(func() {
		for j := range n.serving.byJob {
			n.forget(j)
		}
		s.own.joining--
		n.release(s.own)
	})
	<-n.stopped
}

// Reserve serves a rank that looks for its job.
func (s service) Reserve(ctx context.Context, request *wire.Job) (answer *wire.Reservation, err error) {
	n := s.node
	defer n.recoverPanic(&err)
	n.locked(func() {
		switch d := n.serving; {
		case d == nil || callerOf(ctx).proved != d.key.Name() || len(request.GetName()) != jobNameSize:
			err = status.Error(codes.InvalidArgument, "expected a job's name, at a server")
		case n.stopping() || d.oneJob && d.Formed+d.Failed > 0:
			err = status.Error(codes.Unavailable, "the server is stopping")
		default:
			answer = &wire.Reservation{Salt: n.reserve(jobName(request.GetName())).salt, Lasting: !d.oneJob}
		}
	})
	return answer, err
}

// reserve finds or opens the job's undecided rendezvous, so a name serves one job after another.
func (n *node) reserve(name jobName) *reservation {
	d := n.serving
	if r := d.open[name]; r != nil && r.job.rendezvous.outcome == nil {
		r.expiry.Reset(reservedFor)
		return r
	}
	r := &reservation{name: name, salt: []byte(rand.Text())}
	r.job = n.job(d.key.Derive("job", r.salt))
	d.open[name], d.byJob[r.job] = r, r
	r.expiry = n.afterTimeout(reservedFor, func() {
		if hosted := r.job.rendezvous; hosted != nil && hosted.first == nil {
			n.forget(r.job)
		}
	})
	n.host(r.job, failureKept)
	return r
}

func (d *serverState) count(decided *hostedRendezvous) {
	if d != nil && decided.succeeded() {
		d.Formed++
	} else if d != nil {
		d.Failed++
	}
}

func (n *node) dropReservation(j *job) {
	d := n.serving
	if d == nil {
		return
	}
	r := d.byJob[j]
	r.expiry.Stop()
	delete(d.byJob, j)
	if d.open[r.name] == r {
		delete(d.open, r.name)
	}
	if j.rendezvous.outcome == nil {
		d.Abandoned++
	}
	n.jobs[d.key.Name()].changed.signal()
}
