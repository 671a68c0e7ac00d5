package mesh

import (
	"slices"
	"sync"

	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/host"
	"goccl/internal/handshake"
	"goccl/internal/threads"
	"goccl/transport"
	"goccl/transport/fabric"
	"goccl/transport/shm"
	"goccl/transport/tcp"
)

// endpoint is a set of links and the engine that drives them. A process's communicators share one, unless their settings differ, or
// several ranks of the same communicator live in the process: each of those needs its own.
type endpoint struct {
	*shm.Endpoint
	options  options
	networks []openNetwork // one for each kind
	engine   *host.Engine
	users    map[handshake.Name]bool // the communicators, by their secrets; the Machine's lock guards it

	warned   sync.Map // the subjects of WarnOnce
	measured sync.Map // of *wire.LinkNote, by the netif.NetworkID at the other end
	liveness liveness
}

// options are the settings that an endpoint lives by.
type options struct {
	tcp       tcp.Options
	fabric    fabric.Options
	fabricUse fabricUse
}

func (mc *Machine) optionsOf(s *config.Settings) options {
	o := options{
		tcp: tcp.Options{Sockets: s.Sockets, TLS: s.TLS, Compression: s.Compression, Streams: s.Streams(), Timeout: s.HeartbeatTimeout},
		fabric: fabric.Options{
			Adapters: s.Adapters, Sockets: s.Sockets, Requested: s.Net == config.FabricNet, NoRDMA: s.NoRDMA,
			Timeout: s.HeartbeatTimeout,
		},
		fabricUse: mc.fabricUseOf(s),
	}
	if o.fabricUse != fabricNowhere {
		o.fabric.Nearby = mc.nearbyAdapters(s)
	}
	return o
}

// acquire returns an endpoint that the communicator with this secret is not using yet.
func (mc *Machine) acquire(user handshake.Name, settings *config.Settings, log *zap.Logger) (*endpoint, error) {
	wanted := mc.optionsOf(settings)
	mc.mu.Lock()
	defer mc.mu.Unlock()
	for _, e := range mc.endpoints {
		if !e.users[user] && e.options == wanted {
			e.users[user] = true
			return e, nil
		}
	}
	if err := threads.Reserve(len(mc.endpoints) + 1); err != nil {
		return nil, fault.Wrap(fault.System, err, "cannot start another rank in this process")
	}
	e := &endpoint{options: wanted, users: map[handshake.Name]bool{user: true}}
	if err := e.open(mc.networks, log); err != nil {
		return nil, err
	}
	mc.endpoints = append(mc.endpoints, e)
	return e, nil
}

func (e *endpoint) open(kinds []networkKind, log *zap.Logger) (err error) {
	if e.Endpoint, err = shm.Open(e.liveness.checkAll); err != nil {
		return fault.Wrap(fault.System, err, "cannot set up shared memory")
	}
	for _, kind := range kinds {
		n, err := kind.open(e.Doorbell(), &e.options)
		if err != nil {
			n = nil
			log.Named("NET").Info("cannot listen for other hosts", zap.String("because", err.Error()))
		}
		e.networks = append(e.networks, openNetwork{kind, n, err})
	}
	e.engine = host.NewEngine(e.Doorbell(), e.opened()...)
	return nil
}

func (e *endpoint) opened() (networks []transport.Network) {
	for _, n := range e.networks {
		if n.network != nil {
			networks = append(networks, n.network)
		}
	}
	return networks
}

// admitRemote lets the networks' links use a secret, until stop is called.
func (e *endpoint) admitRemote(secret handshake.Secret) (stop func()) {
	var stops []func()
	for _, n := range e.opened() {
		stops = append(stops, n.Admit(secret))
	}
	return func() {
		for _, stop := range stops {
			stop()
		}
	}
}

// release closes the endpoint with its last user.
func (mc *Machine) release(e *endpoint, user handshake.Name) {
	mc.mu.Lock()
	defer mc.mu.Unlock()
	delete(e.users, user)
	if len(e.users) > 0 {
		return
	}
	mc.endpoints = slices.DeleteFunc(mc.endpoints, func(other *endpoint) bool { return other == e })
	e.engine.Close()
	for _, n := range e.opened() {
		n.Close()
	}
	e.Close()
}
