package control

// A server forgets a job once it has met. So that `goccl status` can still ask there, some of the job's ranks keep a
// connection open, over which the server asks them.

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/pkg/errors"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"goccl/core/internal/config"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
	"goccl/internal/handshake"
)

// surveyLimit is longer than a rank waits for its stopped peers.
const surveyLimit = 4 * time.Second

// Served is how to reach a server.
type Served struct {
	address  string
	key      handshake.Secret
	encrypt  handshake.Encryption
	sameUser bool // there is no token, so the server must be this user's
}

func servedAt(address string, settings config.Settings) Served {
	return Served{address: address, key: TokenKey(settings.Token), encrypt: settings.TLS, sameUser: settings.Token == ""}
}

// Address is empty for the zero value.
func (s Served) Address() string { return s.address }

func (s Served) dial(ctx context.Context) (*client, error) {
	ctx, cancel := clock.WithTimeout(ctx, handshake.Timeout)
	defer cancel()
	c, err := dialRoute(ctx, route{network: "tcp", address: s.address},
		&secretCredentials{secret: s.key, result: make(chan error, 1), encrypt: s.encrypt, sameUser: s.sameUser})
	if errors.Is(err, handshake.ErrOtherUser) {
		return nil, fault.New(fault.InvalidUsage, "the server at %s belongs to another user. To share a server between users, "+
			"set GOCCL_TOKEN to the same long random text for it and for every rank.", s.address)
	}
	return c, err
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
	c, err := servedAt(id.server(), settings).dial(ctx)
	if errors.Is(err, handshake.ErrRefused) {
		return nil, fault.New(fault.InvalidUsage, "the server at %s has another GOCCL_TOKEN, or is not goccl", address)
	}
	if errors.Is(err, fault.InvalidUsage) {
		return nil, err
	}
	if err != nil {
		return nil, fault.Wrap(fault.System, err, "no server answers at %s", address)
	}
	defer c.close()
	ctx, cancel := clock.WithTimeout(ctx, 2*surveyLimit)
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
	requests chan chan []byte
}

// checkToken refuses a caller that has not proved the token of a lasting server.
func (s service) checkToken(ctx context.Context) error {
	if d := s.node.serving; d == nil || d.oneJob || callerOf(ctx).proved != d.key.Name() {
		return status.Error(codes.InvalidArgument, "expected the token, at a server")
	}
	return nil
}

// Watch serves a rank of a running job.
func (s service) Watch(stream wire.Control_WatchServer) (err error) {
	n := s.node
	defer n.recoverPanic(&err)
	w := &watcher{requests: make(chan chan []byte)}
	if err := s.checkToken(stream.Context()); err != nil {
		return err
	}
	n.locked(func() { n.serving.watchers[w] = true })
	defer n.locked(func() { delete(n.serving.watchers, w) })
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
	defer n.recoverPanic(&err)
	if err := s.checkToken(stream.Context()); err != nil {
		return err
	}
	n.survey(stream.Context(), func(text []byte) {
		_ = stream.Send(&wire.Status{Text: text}) // the asker sees the error too
	})
	return nil
}

// Survey returns what the server's running jobs say of themselves.
func (s *Server) Survey() (texts [][]byte) {
	s.node.survey(s.node.ctx, func(text []byte) { texts = append(texts, text) })
	return texts
}

// survey calls take for each answer, one at a time.
func (n *node) survey(ctx context.Context, take func(text []byte)) {
	ctx, cancel := clock.WithTimeout(ctx, surveyLimit)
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
				take(text)
			case <-ctx.Done():
			}
			return
		}
	}
	n.locked(func() {
		for w := range n.serving.watchers {
			asking.Go(func() { ask(w) })
		}
	})
	asking.Wait()
}
