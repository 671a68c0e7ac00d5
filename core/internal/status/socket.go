package status

// Each process with a communicator listens on an abstract Unix socket, which leaves no file and is listed in
// /proc/net/unix. Both ends check that the other is the same user.

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/fault"
	"goccl/internal/clock"
	"goccl/internal/handshake"
)

// Request lists, by communicator, the other ranks that a process should ask. If it is empty the process describes its own.
type Request map[string][]int

// How long to wait for an answer. A process describes its own ranks at once, but may have to wait for other ranks.
const ownLimit, othersLimit = time.Second, 4 * time.Second

func socketPrefix() string { return fmt.Sprintf("@goccl-status-%d-", os.Geteuid()) }

// Serve answers requests until stop is called.
func Serve(describe func(Request) []Comm, report func(error)) (stop func(), err error) {
	listener, err := handshake.ListenLocally(fmt.Sprint(socketPrefix(), os.Getpid(), "-", rand.Text()[:8]))
	if err != nil {
		return nil, err
	}
	fault.Go(report, func() {
		for {
			conn, err := listener.Accept()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil: // out of descriptors, for now
				time.Sleep(100 * time.Millisecond)
			default:
				fault.Go(report, func() { answer(conn, describe) })
			}
		}
	})
	return func() { _ = listener.Close() }, nil
}

func answer(conn net.Conn, describe func(Request) []Comm) {
	defer conn.Close()
	defer handshake.Done(conn)
	lift := clock.LimitIO(conn, handshake.Timeout)
	defer lift()
	var request Request
	if json.NewDecoder(io.LimitReader(conn, 16<<20)).Decode(&request) == nil {
		_, _ = conn.Write(Encode(describe(request)))
	}
}

// Encode returns the JSON of an Answer.
func Encode(comms []Comm) []byte {
	text, _ := json.Marshal(Answer{Version, comms})
	return text
}

// Decode reads what Encode wrote.
func Decode(text []byte) ([]Comm, error) {
	var a Answer
	err := json.Unmarshal(text, &a)
	if a.Version > Version { // that would also explain an error
		return nil, errors.New("a job runs a newer goccl than this command")
	}
	if err != nil {
		return nil, errors.WithStack(err)
	}
	return a.Comms, nil
}

func ask(ctx context.Context, socket string, request Request, limit time.Duration) ([]Comm, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	defer conn.Close()
	if err := handshake.CheckUser(conn, os.Geteuid()); err != nil {
		return nil, err
	}
	lift := clock.LimitIO(conn, limit)
	defer lift()
	_ = json.NewEncoder(conn).Encode(request) // reading fails too
	text, err := io.ReadAll(conn)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	return Decode(text)
}

// Find asks this user's processes in this network namespace, and through them their peers elsewhere. It also returns the
// ids of the processes that are there but did not answer.
func Find(ctx context.Context) (parts []Comm, silent []int, err error) {
	listing, err := os.ReadFile("/proc/net/unix")
	if err != nil {
		return nil, nil, errors.WithStack(err)
	}
	requests := map[string]Request{}
	for word := range strings.FieldsSeq(string(listing)) {
		if strings.HasPrefix(word, socketPrefix()) {
			requests[word] = nil
		}
	}
	s := &survey{sockets: map[string]string{}, covered: map[string]map[int]bool{}}
	s.askAll(ctx, requests, ownLimit)
	s.askAll(ctx, s.requestsForMissingRanks(), othersLimit)
	return s.parts, slices.Sorted(slices.Values(s.silent)), nil
}

// survey collects the answers of this host's processes.
type survey struct {
	mu      sync.Mutex // guards the rest during askAll
	parts   []Comm
	silent  []int                   // the ids of processes that did not answer in time
	sockets map[string]string       // by communicator: the socket of one process that is in it
	covered map[string]map[int]bool // by communicator: the ranks that have been described or asked for
}

// askAll sends each socket its request, all at once.
func (s *survey) askAll(ctx context.Context, requests map[string]Request, limit time.Duration) {
	var asking sync.WaitGroup
	for socket, request := range requests {
		asking.Go(func() {
			comms, err := ask(ctx, socket, request, limit)
			s.record(socket, comms, err)
		})
	}
	asking.Wait()
}

func (s *survey) record(socket string, comms []Comm, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		var pid int
		_, _ = fmt.Sscanf(socket, socketPrefix()+"%d", &pid)
		s.silent = append(s.silent, pid)
	}
	for _, c := range comms {
		s.parts = append(s.parts, c)
		s.sockets[c.ID] = socket
		if s.covered[c.ID] == nil {
			s.covered[c.ID] = map[int]bool{}
		}
		for _, r := range c.Ranks {
			s.covered[c.ID][r.Rank] = true
		}
	}
}

// requestsForMissingRanks has one process of each communicator ask the ranks that have not answered on this host.
func (s *survey) requestsForMissingRanks() map[string]Request {
	requests := map[string]Request{}
	for _, c := range s.parts {
		socket, covered := s.sockets[c.ID], s.covered[c.ID]
		for rank := 0; rank < c.Size && len(covered) < c.Size; rank++ {
			if covered[rank] {
				continue
			}
			covered[rank] = true
			if requests[socket] == nil {
				requests[socket] = Request{}
			}
			requests[socket][c.ID] = append(requests[socket][c.ID], rank)
		}
	}
	return requests
}
