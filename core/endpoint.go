package core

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

// endpoint is a set of links and the engine that drives them. A process's communicators share one, unless their
// settings differ, or several ranks of the same communicator live in the process: each of those needs its own.
type endpoint struct {
	*shm.Endpoint
	options endpointOptions
	engine  *host.Engine
	users   map[handshake.Name]bool // communicators; guarded by endpoints

	tcp      *tcp.Network    // nil if it could not be opened
	noTCP    error           // why not; it matters only to a communicator that spans hosts
	fabric   *fabric.Network // nil if the options rule it out; started by the first communicator that needs it
	networks []transport.Network

	warned sync.Map // the subjects of warnOnce
}

type endpointOptions struct {
	tcp       tcp.Options
	fabric    fabric.Options
	fabricUse fabricUse
}

var endpoints struct {
	sync.Mutex
	open []*endpoint
}

func optionsOf(s *config.Settings) endpointOptions {
	o := endpointOptions{
		tcp: tcp.Options{Sockets: s.Sockets, TLS: s.TLS, Streams: s.Streams(), Patience: s.HeartbeatTimeout},
		fabric: fabric.Options{
			Adapters: s.Adapters, Sockets: s.Sockets, Asked: s.Net == config.FabricNet, NoRDMA: s.NoRDMA,
			Patience: s.HeartbeatTimeout,
		},
		fabricUse: fabricUseOf(s),
	}
	if o.fabricUse != fabricNowhere {
		o.fabric.Nearby = nearbyAdapters(s)
	}
	return o
}

func acquireEndpoint(user handshake.Name, settings *config.Settings, log *zap.Logger) (*endpoint, error) {
	options := optionsOf(settings)
	endpoints.Lock()
	defer endpoints.Unlock()
	for _, e := range endpoints.open {
		if !e.users[user] && e.options == options {
			e.users[user] = true
			return e, nil
		}
	}
	if err := threads.Reserve(len(endpoints.open) + 1); err != nil {
		return nil, fault.Wrap(fault.System, err, "cannot start another rank in this process")
	}
	links, err := shm.Open(noticeDeaths)
	if err != nil {
		return nil, fault.Wrap(fault.System, err, "cannot set up shared memory")
	}
	e := &endpoint{Endpoint: links, options: options, users: map[handshake.Name]bool{user: true}}
	e.tcp, e.noTCP = tcp.Open(links.Bell(), options.tcp)
	if e.tcp != nil {
		e.networks = append(e.networks, e.tcp)
	} else {
		log.Named("NET").Info("cannot listen for other hosts", zap.String("because", e.noTCP.Error()))
	}
	if options.fabricUse != fabricNowhere {
		e.fabric = fabric.New(links.Bell(), options.fabric)
		e.networks = append(e.networks, e.fabric)
	}
	e.engine = host.NewEngine(links.Bell(), e.networks...)
	endpoints.open = append(endpoints.open, e)
	return e, nil
}

// warnOnce warns of something that all of the endpoint's communicators are likely to meet. After the first time it only
// informs, since a job may make thousands of them.
func (c *Comm) warnOnce(subject, text string) {
	if _, again := c.endpoint.warned.LoadOrStore(subject, nil); again {
		c.log.Named("NET").Info(text)
	} else {
		c.log.Warn(text)
	}
}

// admitRemote lets the networks' links use a secret.
func (e *endpoint) admitRemote(secret handshake.Secret) (stop func()) {
	var stops []func()
	for _, network := range e.networks {
		stops = append(stops, network.Admit(secret))
	}
	return func() {
		for _, stop := range stops {
			stop()
		}
	}
}

func (e *endpoint) release(user handshake.Name) {
	endpoints.Lock()
	defer endpoints.Unlock()
	delete(e.users, user)
	if len(e.users) > 0 {
		return
	}
	endpoints.open = slices.DeleteFunc(endpoints.open, func(other *endpoint) bool { return other == e })
	e.engine.Close()
	for _, network := range e.networks {
		network.Close()
	}
	e.Close()
}

// inThisProcess reports whether address is one of this process's endpoints. Process ids could not tell: containers
// reuse them.
func inThisProcess(address shm.Address) bool {
	endpoints.Lock()
	defer endpoints.Unlock()
	return slices.ContainsFunc(endpoints.open, func(e *endpoint) bool { return e.Address() == address })
}
