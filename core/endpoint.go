package core

import (
	"slices"
	"sync"

	"github.com/pkg/errors"
	"go.uber.org/zap"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/core/internal/host"
	"goccl/internal/handshake"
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

	// A network that could not be opened is nil. Its error matters only to a communicator that spans hosts.
	tcp             *tcp.Network
	fabric          *fabric.Network
	noTCP, noFabric error
	networks        []transport.Network
}

type endpointOptions struct {
	tcp       tcp.Options
	fabric    fabric.Options
	useFabric bool
}

var endpoints struct {
	sync.Mutex
	open []*endpoint
}

func optionsOf(s *config.Settings) endpointOptions {
	o := endpointOptions{
		tcp: tcp.Options{Sockets: s.Sockets, TLS: s.TLS, Streams: s.Streams(), Patience: s.HeartbeatTimeout},
		fabric: fabric.Options{
			Adapters: s.Adapters, Sockets: s.Sockets, Software: s.Net == config.FabricNet, NoRDMA: s.NoRDMA,
			Patience: s.HeartbeatTimeout,
		},
		useFabric: s.Net != config.SocketNet && s.TLS != handshake.EncryptAll, // only TCP can encrypt
	}
	if o.useFabric {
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
	links, err := shm.Open(noticeDeaths)
	if err != nil {
		return nil, fault.Wrap(fault.System, err, "cannot set up shared memory")
	}
	e := &endpoint{Endpoint: links, options: options, users: map[handshake.Name]bool{user: true}}
	if e.tcp, e.noTCP = tcp.Open(links.Bell(), options.tcp); e.tcp != nil {
		e.networks = append(e.networks, e.tcp)
	}
	if options.useFabric {
		switch e.fabric, err = fabric.Open(links.Bell(), options.fabric); {
		case err == nil:
			e.networks = append(e.networks, e.fabric)
			log.Named("NET").Info("libfabric is ready", zap.Stringer("using", e.fabric))
		case errors.Is(err, fabric.ErrAbsent) && !options.fabric.Software:
			log.Named("NET").Info("no RDMA", zap.String("because", err.Error()))
		default:
			e.noFabric = err
		}
	}
	e.engine = host.NewEngine(links.Bell(), e.networks...)
	endpoints.open = append(endpoints.open, e)
	return e, nil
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
	if delete(e.users, user); len(e.users) > 0 {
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
