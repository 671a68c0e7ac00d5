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

// A process answers for itself at once, but may have to wait for other ranks.
const ownLimit, othersLimit = time.Second, 4 * time.Second

func socketPrefix() string { return fmt.Sprintf("@goccl-status-%d-", os.Geteuid()) }

// Serve answers requests until stop is called.
func Serve(describe func(Request) []Comm, report func(error)) (stop func(), err error) {
	gate, err := handshake.ListenLocally(fmt.Sprint(socketPrefix(), os.Getpid(), "-", rand.Text()[:8]))
	if err != nil {
		return nil, err
	}
	fault.Go(report, func() {
		for {
			if conn, err := gate.Accept(); err == nil {
				fault.Go(report, func() { answer(conn, describe) })
			} else if errors.Is(err, net.ErrClosed) {
				return
			} else { // out of descriptors, for now
				time.Sleep(100 * time.Millisecond)
			}
		}
	})
	return func() { _ = gate.Close() }, nil
}

func answer(conn net.Conn, describe func(Request) []Comm) {
	defer conn.Close()
	defer handshake.Dismiss(conn)
	lift := clock.LimitIO(conn, handshake.Timeout)
	defer lift()
	var request Request
	if json.NewDecoder(io.LimitReader(conn, 16<<20)).Decode(&request) == nil {
		_, _ = conn.Write(Encode(describe(request)))
	}
}

// Encode makes an Answer.
func Encode(comms []Comm) []byte {
	text, _ := json.Marshal(Answer{Version, comms})
	return text
}

// Decode is the reverse.
func Decode(text []byte) ([]Comm, error) {
	var a Answer
	if err := json.Unmarshal(text, &a); a.Version > Version {
		return nil, errors.New("a job runs a newer goccl than this command")
	} else if err != nil {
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
	var mu sync.Mutex
	askers, heard := map[string]string{}, map[string]map[int]bool{} // by communicator
	askAll := func(limit time.Duration) {
		var asking sync.WaitGroup
		for socket, request := range requests {
			asking.Go(func() {
				comms, err := ask(ctx, socket, request, limit)
				mu.Lock()
				defer mu.Unlock()
				var pid int
				_, _ = fmt.Sscanf(socket, socketPrefix()+"%d", &pid)
				if errors.Is(err, os.ErrDeadlineExceeded) {
					silent = append(silent, pid)
				}
				for _, c := range comms {
					parts, askers[c.ID] = append(parts, c), socket
					if heard[c.ID] == nil {
						heard[c.ID] = map[int]bool{}
					}
					for _, r := range c.Ranks {
						heard[c.ID][r.Rank] = true
					}
				}
			})
		}
		asking.Wait()
	}
	askAll(ownLimit)
	clear(requests)
	for _, c := range parts {
		for rank := 0; rank < c.Size && len(heard[c.ID]) < c.Size; rank++ {
			if socket := askers[c.ID]; !heard[c.ID][rank] {
				heard[c.ID][rank] = true
				if requests[socket] == nil {
					requests[socket] = Request{}
				}
				requests[socket][c.ID] = append(requests[socket][c.ID], rank)
			}
		}
	}
	askAll(othersLimit)
	return parts, slices.Sorted(slices.Values(silent)), nil
}
