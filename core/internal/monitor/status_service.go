package monitor

// `goccl status` can reach a process in two ways: through a socket on its host, and through the `goccl serve` at which its job met.
// This file keeps those open for as long as the process has communicators.

import (
	"context"
	"sync"

	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/core/internal/status"
)

var statusService = service{servers: map[control.Served]*serverConnection{}}

type service struct {
	mu         sync.Mutex // nothing blocks under it
	users      int
	stopSocket func() // nil if it could not be opened
	servers    map[control.Served]*serverConnection
}

type serverConnection struct {
	users int
	close context.CancelFunc
}

// speaksToServer is true of ranks 0 and 1. One would do, but it may be the very rank that is stuck.
func speaksToServer(v *member.View) bool { return v.Rank < 2 && v.Served != control.Served{} }

func (s *service) add(v *member.View) {
	s.mu.Lock()
	defer s.mu.Unlock()
	log, served := v.Log, v.Served
	logPanic := func(err error) { log.Error(err.Error()) } // it must not keep the View alive
	s.users++
	if s.users == 1 {
		var err error
		if s.stopSocket, err = status.Serve(describeProcess, logPanic); err != nil {
			log.Sugar().Warnf("goccl status will not find this process: %v", err)
		}
	}
	if !speaksToServer(v) {
		return
	}
	if s.servers[served] == nil {
		ctx, cancel := context.WithCancel(context.Background())
		s.servers[served] = &serverConnection{close: cancel}
		fault.Go(logPanic, func() {
			served.Answer(ctx, func() []byte { return status.Encode(describeServed(served)) })
		})
	}
	s.servers[served].users++
}

func (s *service) remove(v *member.View) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.users--
	if s.users == 0 && s.stopSocket != nil {
		s.stopSocket()
	}
	if !speaksToServer(v) {
		return
	}
	connection := s.servers[v.Served]
	connection.users--
	if connection.users == 0 {
		connection.close()
		delete(s.servers, v.Served)
	}
}

// describeProcess answers on the socket.
func describeProcess(request status.Request) []status.Comm {
	return describe(func(v *member.View) []int {
		if len(request) == 0 {
			return []int{v.Rank}
		}
		return request[v.ID]
	})
}

// describeServed answers a server, about every rank of the jobs that met there.
func describeServed(at control.Served) []status.Comm {
	return describe(func(v *member.View) []int {
		if v.Served != at || !speaksToServer(v) {
			return nil
		}
		return v.AllRanks()
	})
}

// describe asks the ranks that choose lists, in every communicator for which that is not nil.
func describe(choose func(*member.View) []int) []status.Comm {
	chosen := monitors.Select(func(v *member.View) bool { return choose(v) != nil })
	described := make([]status.Comm, len(chosen))
	var asking sync.WaitGroup
	for i, m := range chosen {
		asking.Add(1)
		m.View.Go(func() {
			defer asking.Done()
			described[i] = m.Status(choose(m.View))
		})
	}
	asking.Wait()
	return described
}
