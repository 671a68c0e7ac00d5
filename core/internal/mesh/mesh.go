package mesh

import (
	"context"
	"encoding/binary"
	"sync"

	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/host"
	"goccl/internal/handshake"
	"goccl/internal/relay"
	"goccl/transport"
	"goccl/transport/shm"
)

// Ranks is what a Mesh needs to know of its communicator's ranks.
type Ranks interface {
	// Describe names a rank in a message.
	Describe(rank int) string
	// HostID is equal for the ranks of one host.
	HostID(rank int) string
	// AllGatherAtStartUp gives every rank a short note from each, over the control plane.
	AllGatherAtStartUp(ctx context.Context, purpose string, note []byte) ([][]byte, error)

	// AskToCallBack has a rank pass a request to its Mesh.CallBack. It does not block.
	AskToCallBack(rank int, request []byte)

	// HasGone reports whether a rank is known to have left or exited.
	HasGone(rank int) bool
	// UntilGone returns a context that ends with ctx, or when the rank goes.
	UntilGone(ctx context.Context, rank int) (context.Context, context.CancelFunc)
	// ReportExit tells every rank that one's process is ending. It does not block.
	ReportExit(rank int)
}

// Params is what Open needs.
type Params struct {
	Rank        int
	Secret      handshake.Secret // what every connection must prove
	SharedBytes int              // the size of the memory that ShareMemory may be asked for
	Settings    *config.Settings
	Relay       relay.Server // zero if there is none
	Log         *zap.Logger
}

// Mesh is one rank's links to the ranks of a communicator. Once Connect has returned, its methods are safe for concurrent use.
type Mesh struct {
	machine   *Machine
	endpoint  *endpoint
	rank      int
	secret    handshake.Secret
	log       *zap.Logger
	ranks     Ranks
	relay     relay.Server
	nearby    []int         // the other ranks that share memory with this one
	addresses []shm.Address // by rank

	stopAdmitting func() // the secret, on the networks
	stopListening func() // for notes; nil before ListenForNotes
	stopIndirect  func() // nil unless it has links over TCP to other machines
	*startUp             // nil after EndStartUp

	mu     sync.RWMutex     // closing the links excludes any use of them
	links  []transport.Link // by rank; nil before Connect
	closed bool
}

// startUp is what a Mesh needs only while the ranks connect.
type startUp struct {
	settings    *config.Settings
	sharedBytes int
	stopSharing func() // makes the endpoint refuse further shared memory under this secret
}

// Open readies a rank for its peers' connections, so it comes before the rendezvous. EndStartUp and Close must follow.
func (mc *Machine) Open(p Params) (*Mesh, error) {
	e, err := mc.acquire(p.Secret.Name(), p.Settings, p.Log)
	if err != nil {
		return nil, err
	}
	return &Mesh{
		machine: mc, endpoint: e, rank: p.Rank, secret: p.Secret, log: p.Log, relay: p.Relay, stopAdmitting: e.admitRemote(p.Secret),
		startUp: &startUp{settings: p.Settings, sharedBytes: p.SharedBytes, stopSharing: e.Admit(p.Secret, p.SharedBytes)},
	}, nil
}

// EndStartUp follows Connect and ShareMemory, or the failure to get that far.
func (m *Mesh) EndStartUp() {
	m.stopSharing()
	m.startUp = nil
}

// Engine drives the links.
func (m *Mesh) Engine() *host.Engine { return m.endpoint.engine }

// Doorbell wakes whoever drives the engine.
func (m *Mesh) Doorbell() transport.Doorbell { return m.endpoint.Doorbell() }

// EndpointID is random, and equal for the communicators that share an endpoint.
func (m *Mesh) EndpointID() uint64 {
	address := m.endpoint.Address()
	return binary.LittleEndian.Uint64(address[:])
}

// WithLinks calls f with the link to each rank, this one too, and keeps them open meanwhile. It is false if they are closed.
func (m *Mesh) WithLinks(f func([]transport.Link)) bool {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if !m.closed {
		f(m.links)
	}
	return !m.closed
}

// withRemote calls f if the link to a rank is open and belongs to a network.
func (m *Mesh) withRemote(rank int, f func(transport.Remote)) {
	m.WithLinks(func(links []transport.Link) {
		if rank >= len(links) {
			return
		}
		if remote, ok := links[rank].(transport.Remote); ok {
			f(remote)
		}
	})
}

// IsRemote reports whether a rank is reached over a network.
func (m *Mesh) IsRemote(rank int) (is bool) {
	m.withRemote(rank, func(transport.Remote) { is = true })
	return is
}

// Err says why frames cannot pass between this rank and another, or is nil.
func (m *Mesh) Err(rank int) (err error) {
	m.withRemote(rank, func(link transport.Remote) { err = link.Err() })
	return err
}

// Inbound reports whether frames from a rank may be on their way over a network.
func (m *Mesh) Inbound(rank int) (may bool) {
	m.withRemote(rank, func(link transport.Remote) { may = link.Inbound() })
	return may
}

// WarnOnce warns of something that all of the endpoint's communicators are likely to meet. After the first time it only informs, since
// a job may make thousands of them.
func (m *Mesh) WarnOnce(subject, text string) {
	if _, again := m.endpoint.warned.LoadOrStore(subject, nil); again {
		m.log.Named("NET").Info(text)
	} else {
		m.log.Warn(text)
	}
}

// Close gives up the links, which no executor may still use.
func (m *Mesh) Close() {
	m.endpoint.liveness.remove(m)
	m.mu.Lock()
	m.closed = true
	m.mu.Unlock()
	for _, link := range m.links {
		if link != nil {
			link.Close()
		}
	}
	m.stopAdmitting()
	if m.stopListening != nil {
		m.stopListening()
	}
	if m.stopIndirect != nil {
		m.stopIndirect()
	}
	m.machine.release(m.endpoint, m.secret.Name())
}
