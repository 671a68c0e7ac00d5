package control

import (
	"container/list"
	"context"
	"crypto/rand"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"goccl/core/internal/config"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
	"goccl/internal/handshake"
	"goccl/internal/netif"
)

// process has a node while it has any job. Tests make several.
type process struct {
	// adjust, if set, changes the endpoint that a new node advertises.
	adjust func(*endpoint)

	mu    sync.Mutex // taken before a node's
	nodes map[options]*node
}

// options are the settings that a node lives by. A process has a node for each set in use: nearly always one.
type options struct {
	Sockets netif.Choice
	TLS     handshake.Encryption
}

var thisProcess process

func (p *process) allNodes() []*node {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(p.nodes))
}

// withNode calls f, which must add a job, under the lock of a running node.
func (p *process) withNode(settings config.Settings, f func(*node)) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.nodes == nil {
		p.nodes = map[options]*node{}
	}
	o := options{settings.Sockets, settings.TLS}
	for called := false; !called; {
		n := p.nodes[o]
		if n == nil {
			var err error
			if n, err = startNode(o, p.adjust); err != nil {
				return fault.Wrap(fault.System, err, "cannot listen for other ranks")
			}
			p.nodes[o] = n
		}
		n.locked(func() {
			called = !n.stopping()
			if called {
				f(n)
			}
		})
		if !called {
			delete(p.nodes, o)
		}
	}
	return nil
}

// node is the gRPC server and the links that all of a process's communicators share.
type node struct {
	options
	self     endpoint
	hostName string
	kernel   string
	keys     handshake.Keyring
	server   *grpc.Server
	remote   *netif.Listener // nil if it has none
	ctx      context.Context // ends when the last job does
	cancel   context.CancelFunc
	workers  sync.WaitGroup
	stopped  chan struct{} // closed when every worker and socket is gone
	turns    chan struct{} // has a token for each table that is being sent

	slowestHandshake atomic.Int64 // of a time.Duration; it shows how far away the other hosts are

	// mu guards what follows, and all jobs, groups, peers and links. Nobody blocks or calls a Handler under it.
	mu        sync.Mutex
	jobs      map[handshake.Name]*job
	unusedIDs list.List // of *job, oldest first
	peers     map[nodeID]*peer
	unflushed map[*Group]bool // those with events that a neighbour has yet to confirm
	heartbeat *time.Timer
	interval  time.Duration // between heartbeats
	sweeper   *time.Timer
	serving   *serverState // nil unless the node is a Server

	unusedContacts map[ID]*job
	pairs          map[handshake.Name]*pair // by the name of their secret
}

// job is what a node has to do with one secret.
type job struct {
	secret     handshake.Secret
	name       handshake.Name
	revoke     func()
	rendezvous *hostedRendezvous
	groups     map[int]*Group // by rank
	joining    int            // calls of Join that wait for the rendezvous
	early      []arrival      // frames that one of those may turn out to own
	changed    condition      // the rendezvous, or a rank's wait at it
}

// service is the gRPC face of a node.
type service struct {
	wire.UnimplementedControlServer
	node *node
}

// newNode makes a node that does not listen yet. With sameUser it admits no other user of the host.
func newNode(o options, sameUser bool) *node {
	n := &node{
		options: o, hostName: hostName(), kernel: netif.KernelID(), turns: make(chan struct{}, 64),
		stopped: make(chan struct{}), jobs: map[handshake.Name]*job{}, peers: map[nodeID]*peer{}, unflushed: map[*Group]bool{},
		unusedContacts: map[ID]*job{}, pairs: map[handshake.Name]*pair{},
	}
	_, _ = rand.Read(n.self.node[:]) // documented never to fail
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.server = newServer(&secretCredentials{keys: &n.keys, encrypt: o.TLS, sameUser: sameUser, slowest: &n.slowestHandshake})
	wire.RegisterControlServer(n.server, service{node: n})
	return n
}

func startNode(o options, adjust func(*endpoint)) (*node, error) {
	n := newNode(o, false)
	local, err := handshake.ListenLocally(n.self.node.socket())
	if err != nil {
		n.server.Stop()
		return nil, err
	}
	// Without TCP the node advertises no address, and still serves this host.
	remote, address, err := o.Sockets.Listen()
	n.self.Address = address
	if adjust != nil {
		adjust(&n.self)
	}
	n.serve(local)
	if err == nil {
		n.remote = remote
		n.serve(handshake.NewListener(remote))
	}
	return n, nil
}

func (n *node) serve(l net.Listener) {
	n.spawn(func() {
		if err := n.server.Serve(l); err != nil && !n.stopping() {
			n.crash(fault.Wrap(fault.System, err, "cannot accept connections from other ranks"))
		}
	})
}

// job finds or adds secret's job. The caller must give it a use before unlocking.
func (n *node) job(secret handshake.Secret) *job {
	name := secret.Name()
	if n.jobs[name] == nil {
		n.jobs[name] = &job{secret: secret, name: name, revoke: n.keys.Add(secret), groups: map[int]*Group{}}
	}
	return n.jobs[name]
}

// release drops j if it has no use left, and stops the node with its last job.
func (n *node) release(j *job) {
	if j.rendezvous != nil || len(j.groups) > 0 || j.joining > 0 || n.jobs[j.name] != j {
		return
	}
	j.revoke()
	delete(n.jobs, j.name)
	if len(n.jobs) > 0 {
		return
	}
	n.cancel()
	for _, timer := range []*time.Timer{n.heartbeat, n.sweeper} {
		if timer != nil {
			timer.Stop()
		}
	}
	fault.Go(n.crash, func() {
		defer close(n.stopped)
		n.server.Stop()
		n.workers.Wait()
	})
}

func (n *node) stopping() bool { return n.ctx.Err() != nil }

// awaitStopped waits for the node's resources to be freed, if it has no job left.
func (n *node) awaitStopped() {
	if n.stopping() {
		limit := clock.NewTimer(flushLimit)
		defer limit.Stop()
		select {
		case <-n.stopped:
		case <-limit.C:
		}
	}
}

func (n *node) groups(yield func(*Group) bool) {
	for _, j := range n.jobs {
		for _, g := range j.groups {
			if !yield(g) {
				return
			}
		}
	}
}

func (n *node) locked(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f()
}

// spawn runs f, which must return soon after the node's context ends.
func (n *node) spawn(f func()) {
	n.workers.Add(1)
	fault.Go(n.crash, func() {
		defer n.workers.Done()
		f()
	})
}

// after calls f under the lock, unless the node has stopped by then. It is for pacing and for tidying up.
func (n *node) after(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, n.whileRunning(f))
}

// afterTimeout is after for giving up on another process. Time during which this one is suspended does not count.
func (n *node) afterTimeout(d time.Duration, f func()) *clock.Timer {
	return clock.AfterFunc(d, n.whileRunning(f))
}

func (n *node) whileRunning(f func()) func() {
	return func() {
		defer n.recoverPanic(new(error))
		n.locked(func() {
			if !n.stopping() {
				f()
			}
		})
	}
}

// recoverPanic, when deferred, does for a goroutine that gRPC or a timer started what fault.Go does for ours.
func (n *node) recoverPanic(err *error) {
	if value := recover(); value != nil {
		*err = fault.Panicked(value)
		n.crash(*err)
	}
}

// crash fails every communicator, since the node can no longer be trusted to watch over them.
func (n *node) crash(err error) {
	defer func() { _ = recover() }() // nobody is left to tell
	n.locked(func() {
		for g := range n.groups {
			g.failEverywhere(fault.From(err))
		}
	})
}
