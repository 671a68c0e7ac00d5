package redisstore

import (
	"context"
	"crypto/tls"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/pkg/errors"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"goccl/core/internal/fault"
	"goccl/internal/clock"
)

const (
	timeToLive   = 5 * time.Second // of a notice, which matters if its poster is killed
	longestPause = 50 * time.Millisecond
)

// Store is a connection to one Redis.
type Store struct {
	client *redis.Client
	prefix string // of its keys

	stopDials context.CancelFunc
	dialling  sync.RWMutex // each dial holds it for reading
}

type silent struct{}

func (silent) Printf(context.Context, string, ...any) {}

// The client's own log goes to descriptor 2, and Go ends the process when that is a broken pipe.
var silence = sync.OnceFunc(func() { redis.SetLogger(silent{}) })

// Open takes host:port[/prefix], or a redis:// or rediss:// URL. It does not connect yet. Its error does not show a password.
func Open(address string) (*Store, error) {
	prefix := ""
	if !strings.Contains(address, "://") {
		address, prefix, _ = strings.Cut(address, "/")
		if prefix != "" {
			prefix += "/"
		}
		address = "redis://" + address
	}
	options, err := redis.ParseURL(strings.Replace(address, "tcp://", "redis://", 1))
	if err == nil && options.Network == "tcp" {
		_, port, _ := net.SplitHostPort(options.Addr)
		_, err = net.LookupPort("tcp", port)
	}
	if err != nil {
		return nil, errors.New("expected host:port[/prefix], redis://[:password@]host:port[/database] or goccl://host:port")
	}
	silence()
	options.Protocol, options.DisableIdentity, options.ContextTimeoutEnabled = 2, true, true
	options.MaxRetries, options.DialerRetries = -1, 1
	options.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	open, stop := context.WithCancel(context.Background())
	s := &Store{prefix: prefix + "goccl:restore:", stopDials: stop}
	// The client dials in the background, and its own way goes on with a TLS handshake after it has been closed.
	options.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
		s.dialling.RLock()
		defer s.dialling.RUnlock()
		if open.Err() != nil {
			return nil, net.ErrClosed
		}
		ctx, cancel := context.WithTimeout(ctx, timeToLive)
		defer cancel()
		defer context.AfterFunc(open, cancel)()
		if options.TLSConfig != nil {
			return (&tls.Dialer{Config: options.TLSConfig}).DialContext(ctx, network, address)
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	s.client = redis.NewClient(options)
	return s, nil
}

// Close leaves no socket.
func (s *Store) Close() {
	s.stopDials()
	s.dialling.Lock()
	defer s.dialling.Unlock()
	_ = s.client.Close()
}

func (s *Store) String() string { return "the Redis at " + s.client.Options().Addr }

// Post keeps a notice under a key until remove is called.
func (s *Store) Post(ctx context.Context, key, notice string) (remove func(), err error) {
	set := func(ctx context.Context) error { return s.client.Set(ctx, s.prefix+key, notice, timeToLive).Err() }
	if err := s.retry(ctx, func(ctx context.Context) (bool, error) { return true, set(ctx) }); err != nil {
		return nil, err
	}
	stop, stopped := make(chan struct{}), make(chan struct{})
	briefly := func(f func(context.Context) error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeToLive/5)
		defer cancel()
		_ = f(ctx) // a renewal is tried again, and a notice that stays expires
	}
	fault.Go(func(error) {}, func() {
		defer close(stopped)
		for {
			select {
			case <-time.After(timeToLive / 5):
				briefly(set)
			case <-stop:
				briefly(func(ctx context.Context) error { return s.client.Del(ctx, s.prefix+key).Err() })
				return
			}
		}
	})
	return func() {
		close(stop)
		<-stopped
	}, nil
}

// ErrAbsent is the end of a wait during which Redis answered.
var ErrAbsent = errors.New("no notice")

// Await returns the first notice that differs from the old one.
func (s *Store) Await(ctx context.Context, key, old string) (notice string, err error) {
	err = s.retry(ctx, func(ctx context.Context) (_ bool, err error) {
		notice, err = s.client.Get(ctx, s.prefix+key).Result()
		if errors.Is(err, redis.Nil) {
			return false, nil
		}
		return notice != old, err
	})
	return notice, err
}

// tryOnce gives the attempt a Deadline, since the client's reads heed nothing else. If the process is stopped meanwhile, that
// costs only this attempt.
func tryOnce(ctx context.Context, try func(context.Context) (bool, error)) (bool, error) {
	if left, limited := clock.Remaining(ctx); limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, left)
		defer cancel()
	}
	return try(ctx)
}

// retry tries until ctx ends, since Redis may start after its clients.
func (s *Store) retry(ctx context.Context, try func(context.Context) (done bool, err error)) error {
	var lastErr error
	for pause := time.Millisecond; ; pause = min(2*pause, longestPause) {
		done, err := tryOnce(ctx, try)
		left, limited := clock.Remaining(ctx)
		switch reply := redis.Error(nil); {
		case err == nil && done:
			return nil
		case err == nil:
			lastErr = ErrAbsent
		case errors.As(err, &reply) && !redis.IsLoadingError(err):
			return fault.Wrap(fault.System, err, "%v refused", s)
		case lastErr == nil || ctx.Err() == nil && (!limited || left > longestPause):
			lastErr = fault.Wrap(fault.Timeout, err, "%v did not answer", s)
		}
		select {
		case <-ctx.Done():
			return lastErr
		case <-time.After(pause):
		}
	}
}
