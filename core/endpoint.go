package core

import (
	"slices"
	"sync"

	"goccl/core/internal/fault"
	"goccl/core/internal/host"
	"goccl/internal/handshake"
	"goccl/transport/shm"
)

// endpoint is a set of links and the engine that drives them. A process's communicators share one, unless several
// ranks of the same communicator live in the process: each of those needs its own.
type endpoint struct {
	*shm.Endpoint
	engine *host.Engine
	users  map[handshake.Name]bool // communicators; guarded by endpoints
}

var endpoints struct {
	sync.Mutex
	open []*endpoint
}

func acquireEndpoint(user handshake.Name) (*endpoint, error) {
	endpoints.Lock()
	defer endpoints.Unlock()
	for _, e := range endpoints.open {
		if !e.users[user] {
			e.users[user] = true
			return e, nil
		}
	}
	links, err := shm.Open()
	if err != nil {
		return nil, fault.Wrap(fault.System, err, "cannot set up shared memory")
	}
	e := &endpoint{Endpoint: links, engine: host.NewEngine(links.Bell()), users: map[handshake.Name]bool{user: true}}
	endpoints.open = append(endpoints.open, e)
	return e, nil
}

func (e *endpoint) release(user handshake.Name) {
	endpoints.Lock()
	defer endpoints.Unlock()
	if delete(e.users, user); len(e.users) > 0 {
		return
	}
	endpoints.open = slices.DeleteFunc(endpoints.open, func(other *endpoint) bool { return other == e })
	e.engine.Close()
	e.Close()
}

// inThisProcess reports whether address is one of this process's endpoints. Process ids could not tell: containers
// reuse them.
func inThisProcess(address shm.Address) bool {
	endpoints.Lock()
	defer endpoints.Unlock()
	return slices.ContainsFunc(endpoints.open, func(e *endpoint) bool { return e.Address() == address })
}
