package tcp

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"goccl/internal/clock"
	"goccl/internal/fork"
	"goccl/internal/handshake"
	"goccl/internal/netif"
	"goccl/internal/random"
)

// search is a link's effort to get a set for one role. It ends when there is one, whichever end has dialed it.
type search struct {
	role     role
	replaces uint64
	optional bool // the link has streams that work, and only looks for better ones
	end      context.CancelFunc
	since    clock.Time
	err      error // why the last attempt failed; the link's mu guards it

	answered atomic.Bool   // something has accepted a connection of the present attempt
	failed   chan struct{} // has a value after an attempt that found no peer
}

// startSearch does nothing if one is under way. It needs l.mu.
func (l *link) startSearch(own role, replaces uint64) {
	if l.searches[own] != nil || l.closed {
		return
	}
	n := l.network
	ctx, end := context.WithCancel(n.ctx)
	s := &search{role: own, replaces: replaces, end: end, since: clock.Now(), failed: make(chan struct{}, 1)}
	l.searches[own] = s
	n.spawn(func() { l.keepDialing(ctx, s) })
	if !l.isLocal() {
		n.spawn(func() { l.keepAskingForCalls(ctx, s) })
	}
}

// endSearch needs l.mu.
func (l *link) endSearch(own role) {
	if s := l.searches[own]; s != nil {
		s.end()
		l.searches[own] = nil
	}
}

func (l *link) keepDialing(ctx context.Context, s *search) {
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second) {
		dialed, err := l.dial(ctx, s)
		if err == nil {
			err = l.use(dialed, s.role)
		}
		if ctx.Err() != nil {
			return
		}
		l.mu.Lock()
		s.err = err
		l.mu.Unlock()
		l.network.dropIfUnused(l)
		if !sleep(ctx, pause) {
			return
		}
	}
}

// sleep reports whether ctx has lasted.
func sleep(ctx context.Context, length time.Duration) bool {
	timer := time.NewTimer(length)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

// dial makes one attempt at a set. The first route that works decides how many more connections there are.
func (l *link) dial(ctx context.Context, s *search) (set, error) {
	routes := l.routes()
	ctx, cancel := clock.WithTimeout(ctx, handshake.Timeout)
	defer cancel()
	var peerIsLate atomic.Bool
	try := func(ctx context.Context, route netif.Route) (*connection, error) {
		c, err := l.dialRoute(ctx, route, &s.answered)
		if errors.Is(err, errNotExpected) { // the route works, and a worse one must not win while the peer gets ready
			peerIsLate.Store(true)
			cancel()
		}
		return c, err
	}
	began := time.Now()
	first, failures := netif.Race(ctx, routes, try, (*connection).abort)
	if first == nil {
		if !peerIsLate.Load() {
			s.answered.Store(false)
			notify(s.failed)
		}
		return nil, describeFailures(routes, failures)
	}
	dialed, tried, err := l.dialBeside(ctx, s, first, time.Since(began))
	if err != nil {
		return nil, err
	}
	return dialed, dialed.assign(ctx, assignment{Role: s.role, Replaces: s.replaces, Optional: s.optional, PathsTried: uint8(tried)})
}

func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// dialBeside adds further streams to the first, over its own path and over those other cables that answer about as soon. It also returns
// how many paths it has tried.
func (l *link) dialBeside(ctx context.Context, s *search, first *connection, took time.Duration) (set, int, error) {
	n, offers := l.network, l.offers()
	paths := append([]netif.Route{first.route}, netif.Parallel(first.route, l.routes(), offers)...)
	paths = paths[:min(len(paths), MaxStreams)]
	firstCable := l.noteCable(first, offers)
	roundTrip, patience := first.roundTrip(), 200*time.Millisecond
	if s.optional { // These connections queue behind the link's own data, and no call waits for them.
		roundTrip, patience = firstCable.roundTrip, 2*time.Second
	}
	each := min(l.streamsFor(roundTrip, first.usesBBR()), MaxStreams/len(paths))
	brief, cancel := clock.WithTimeout(ctx, 3*took+patience)
	defer cancel()
	dialed, failures := make(set, len(paths)*each), make([]error, len(paths)*each)
	var dialing sync.WaitGroup
	for i := 1; i < len(dialed); i++ {
		path, limit := i%len(paths), ctx
		if path > 0 {
			limit = brief
		}
		dialing.Go(n.guard(func() {
			c, err := l.dialRoute(limit, paths[path], new(atomic.Bool))
			switch {
			case err != nil:
				failures[i] = err
			case l.noteCable(c, offers).isDetourBeside(firstCable) && path > 0:
				c.abort()
			default:
				c.Path, dialed[i] = uint8(path), c
			}
		}))
	}
	dialing.Wait()
	dialed[0] = first
	dialed = slices.DeleteFunc(dialed, func(c *connection) bool { return c == nil })
	for i := 0; i < len(failures); i += len(paths) {
		if failures[i] != nil {
			dialed.abort()
			return nil, 0, describeFailures(paths[:1], failures[i:])
		}
	}
	return dialed, len(paths), nil
}

func (s set) assign(ctx context.Context, a assignment) error {
	a.Set, a.Streams = random.Uint64(), uint8(len(s))
	return s.during(ctx, func() error {
		for i, c := range s {
			a.Index, a.Path = uint8(i), c.Path
			c.assignment = a
			if err := c.send(a); err != nil {
				return err
			}
		}
		return nil
	})
}

// dialRoute returns a connection whose hello has been answered. It sets answered once TCP has connected.
func (l *link) dialRoute(ctx context.Context, route netif.Route, answered *atomic.Bool) (c *connection, err error) {
	err = errNotExpected
	for _, name := range slices.Backward(l.secretNames()) { // the peer may be done with some
		secret, ok := l.network.keys.Find(name)
		if !ok {
			continue
		}
		var socket net.Conn
		if socket, err = route.Dial(ctx); err != nil {
			break
		}
		answered.Store(true)
		if c, err = l.greet(ctx, socket, secret); err == nil {
			c.route = route
		}
		if !errors.Is(err, handshake.ErrRefused) && !errors.Is(err, errNotExpected) {
			break
		}
	}
	return c, err
}

// greet runs the dialer's side of a new socket, up to the answer to its hello.
func (l *link) greet(ctx context.Context, socket net.Conn, secret handshake.Secret) (*connection, error) {
	c := &connection{wire: &wire{Conn: fork.Conn(socket)}, socket: socket}
	encrypt := l.network.TLS
	if !l.isLocal() {
		encrypt = encrypt.ToAnotherMachine()
	}
	err := set{c}.during(ctx, func() (err error) {
		if c.Conn, err = handshake.DialRemote(c.wire, secret, encrypt); err != nil {
			return err
		}
		var answer uint8
		err = c.ask(hello{version, l.network.id, l.peer}, &answer)
		if err == nil && answer != agreed {
			return errNotExpected
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

func describeFailures(routes []netif.Route, failures []error) error {
	if len(routes) == 0 {
		return errors.New("it offers no address that leads there; see NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY")
	}
	tried := make([]string, len(routes))
	for i, route := range routes {
		var errno syscall.Errno
		var timeout net.Error
		switch err := failures[i]; {
		case errors.As(err, &errno):
			tried[i] = fmt.Sprintf("%v (%v)", route, errno)
		case err == nil || errors.As(err, &timeout):
			tried[i] = fmt.Sprintf("%v (no answer)", route)
		default:
			tried[i] = fmt.Sprintf("%v (%v)", route, err)
		}
	}
	return errors.Errorf("tried %s", strings.Join(tried, ", "))
}
