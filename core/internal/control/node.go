package control

import (
	"container/list"
	"context"
	"crypto/rand"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/handshake"
)

// process has a node while it has any job. Tests make several.
type process struct {
	// adjust, if set, changes the endpoint that a new node advertises.
	adjust func(*endpoint)

	mu   sync.Mutex // taken before a node's
	node *node
}

var thisProcess process

// withNode calls f, which must add a job, under the lock of a running node.
func (p *process) withNode(f func(*node)) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for called := false; !called; {
		if p.node == nil {
			if p.node, err = startNode(p.adjust); err != nil {
				return fault.Wrap(fault.System, err, "cannot listen for other ranks")
			}
		}
		p.node.locked(func() {
			if called = !p.node.stopping(); called {
				f(p.node)
			}
		})
		if !called {
			p.node = nil
		}
	}
	return nil
}

// node is the gRPC server and the links that all of a process's communicators share.
type node struct {
	self     endpoint
	hostName string
	kernel   string
	keys     handshake.Keyring
	server   *grpc.Server
	ctx      context.Context // ends when the last job does
	cancel   context.CancelFunc
	workers  sync.WaitGroup
	stopped  chan struct{} // closed when every worker and socket is gone

	// mu guards what follows, and all jobs, groups, peers and links. Nobody blocks or calls a Handler under it.
	mu        sync.Mutex
	jobs      map[handshake.Name]*job
	unusedIDs list.List // of *job, oldest first
	peers     map[nodeID]*peer
	pulse     *time.Timer
	interval  time.Duration // between pulses
	sweeper   *time.Timer
}

// job is what a node has to do with one secret.
type job struct {
	secret     handshake.Secret
	name       handshake.Name
	revoke     func()
	rendezvous *rendezvous
	groups     map[int]*Group // by rank
	joining    int            // calls of Join that wait for the rendezvous
	early      []arrival      // frames that one of those may turn out to own
	changed    event          // the rendezvous, or a visit to it
}

// service is the gRPC face of a node.
type service struct {
	wire.UnimplementedControlServer
	node *node
}

func startNode(adjust func(*endpoint)) (*node, error) {
	n := &node{
		self: endpoint{network: localNetwork()}, hostName: hostName(), kernel: kernelID(),
		stopped: make(chan struct{}), jobs: map[handshake.Name]*job{}, peers: map[nodeID]*peer{},
	}
	_, _ = rand.Read(n.self.node[:]) // documented never to fail
	local, err := listen("unix", n.self.node.socket())
	if err != nil {
		return nil, err
	}
	gates := []*gate{local}
	// Without TCP the node advertises no address, and still serves this host.
	if remote, err := listen("tcp", ":0"); err == nil {
		gates = append(gates, remote)
		if address, ok := remote.Addr().(*net.TCPAddr); ok {
			n.self.port, n.self.ips = address.AddrPort().Port(), packAddresses(localAddresses()...)
		}
	}
	if adjust != nil {
		adjust(&n.self)
	}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.server = newServer(&n.keys)
	wire.RegisterControlServer(n.server, service{node: n})
	for _, g := range gates {
		n.spawn(func() {
			if err := n.server.Serve(g); err != nil && !n.stopping() {
				n.crash(fault.Wrap(fault.System, err, "cannot accept connections from other ranks"))
			}
		})
	}
	return n, nil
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
	for _, timer := range []*time.Timer{n.pulse, n.sweeper} {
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

// settle waits for the node's resources to be freed, if it has no job left.
func (n *node) settle() {
	if n.stopping() {
		select {
		case <-n.stopped:
		case <-time.After(flushLimit):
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

// after calls f under the lock, unless the node has stopped by then.
func (n *node) after(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, func() {
		defer n.rescue(new(error))
		n.locked(func() {
			if !n.stopping() {
				f()
			}
		})
	})
}

// rescue, when deferred, does for a goroutine that gRPC or a timer started what fault.Go does for ours.
func (n *node) rescue(err *error) {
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
			g.breakDown(fault.From(err))
		}
	})
}
