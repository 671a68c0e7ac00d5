package control

// A server forgets a job once it has met. So that `goccl status` can still ask there, some of the job's ranks keep a
// connection open, over which the server asks them.

import (
	"context"
	"io"
	"net"
	"sync"
	"time"

	"github.com/pkg/errors"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"goccl/core/internal/config"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/handshake"
)

// surveyLimit is longer than a rank waits for its stopped peers.
const surveyLimit = 4 * time.Second

// Owner says whose a connection is. A survey shows only the jobs of the one who asks; a negative owner sees none.
type Owner func(net.Conn) int

// Served is how to reach a server.
type Served struct {
	address string
	key     handshake.Secret
	encrypt handshake.Encryption
}

// Address is empty for the zero value.
func (s Served) Address() string { return s.address }

func (s Served) dial(ctx context.Context) (*client, error) {
	ctx, cancel := context.WithTimeout(ctx, handshake.Timeout)
	defer cancel()
	return dialRoute(ctx, route{network: "tcp", address: s.address},
		&secretCredentials{secret: s.key, result: make(chan error, 1), encrypt: s.encrypt})
}

// Answer serves the server's surveys until ctx ends, and finds the server again if it restarts.
func (s Served) Answer(ctx context.Context, describe func() []byte) {
	for pause := time.Second; ; pause = min(2*pause, 30*time.Second) {
		if c, err := s.dial(ctx); err == nil {
			stream, err := wire.NewControlClient(c).Watch(ctx)
			for pause = time.Second; err == nil; {
				if _, err = stream.Recv(); err == nil {
					err = stream.Send(&wire.Status{Text: describe()})
				}
			}
			c.close()
		}
		if !sleep(ctx, pause) {
			return
		}
	}
}

// Survey returns what the jobs that met at a server say of themselves.
func Survey(ctx context.Context, address string, settings config.Settings) (texts [][]byte, err error) {
	id, err := ServedID(address, "")
	if err != nil {
		return nil, err
	}
	c, err := Served{id.server(), tokenKey(settings.Token), settings.TLS}.dial(ctx)
	if errors.Is(err, handshake.ErrRefused) {
		return nil, fault.New(fault.InvalidUsage, "the server at %s has another GOCCL_TOKEN, or is not goccl", address)
	} else if err != nil {
		return nil, fault.Wrap(fault.System, err, "no server answers at %s", address)
	}
	defer c.close()
	ctx, cancel := context.WithTimeout(ctx, 2*surveyLimit)
	defer cancel()
	stream, err := wire.NewControlClient(c).Survey(ctx, new(wire.Status))
	for err == nil {
		var answer *wire.Status
		if answer, err = stream.Recv(); err == nil {
			texts = append(texts, answer.GetText())
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, fault.Wrap(fault.System, err, "the server at %s did not finish its answer", address)
	}
	return texts, nil
}

// watcher takes requests, each of which has room for its answer.
type watcher struct {
	owner    int
	requests chan chan []byte
}

// ownerOf is an error for a caller that has not proved the token.
func (s service) ownerOf(ctx context.Context) (int, error) {
	if c, d := callerOf(ctx), s.node.desk; d != nil && !d.oneJob && c.proved == d.key.Name() {
		return d.owner(c), nil
	}
	return 0, status.Error(codes.InvalidArgument, "expected the token, at a server")
}

// Watch serves a rank of a running job.
func (s service) Watch(stream wire.Control_WatchServer) (err error) {
	n := s.node
	defer n.rescue(&err)
	w := &watcher{requests: make(chan chan []byte)}
	if w.owner, err = s.ownerOf(stream.Context()); err != nil {
		return err
	}
	n.locked(func() { n.desk.watchers[w] = true })
	defer n.locked(func() { delete(n.desk.watchers, w) })
	for err == nil {
		select {
		case <-stream.Context().Done():
			return nil
		case answers := <-w.requests:
			var answer *wire.Status
			if err = stream.Send(new(wire.Status)); err == nil {
				answer, err = stream.Recv()
			}
			answers <- answer.GetText()
		}
	}
	return err
}

// Survey serves `goccl status`.
func (s service) Survey(_ *wire.Status, stream wire.Control_SurveyServer) (err error) {
	n := s.node
	defer n.rescue(&err)
	owner, err := s.ownerOf(stream.Context())
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(stream.Context(), surveyLimit)
	defer cancel()
	var (
		asking  sync.WaitGroup
		sending sync.Mutex
	)
	ask := func(w *watcher) {
		for requests, answers := w.requests, make(chan []byte, 1); ; requests = nil {
			select {
			case requests <- answers:
				continue
			case text := <-answers:
				sending.Lock()
				defer sending.Unlock()
				_ = stream.Send(&wire.Status{Text: text}) // the asker sees the trouble too
			case <-ctx.Done():
			}
			return
		}
	}
	n.locked(func() {
		for w := range n.desk.watchers {
			if w.owner == owner && owner >= 0 {
				asking.Go(func() { ask(w) })
			}
		}
	})
	asking.Wait()
	return nil
}
