package control

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"math"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/config"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
	"goccl/internal/handshake"
)

// ServedID returns the id of a job that meets at a server. The job with no name is NCCL_COMM_ID's: if nothing listens at
// the address, its rank 0 does.
func ServedID(address, job string) (id ID, err error) {
	address = strings.TrimSpace(address)
	for _, scheme := range []string{"goccl://", "tcp://"} {
		address = strings.TrimSuffix(strings.TrimPrefix(address, scheme), "/")
	}
	host, port, _ := net.SplitHostPort(address)
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 || host == "" ||
		len(address) > checksumAt-serverAt || strings.ContainsAny(address, "\x00/ ") {
		return id, fault.New(fault.InvalidArgument, "%q is not an address of up to %d bytes, such as node0:29550 or [fd00::1]:29550",
			address, checksumAt-serverAt)
	}
	name := nameOf(job)
	copy(id[:], idMagic)
	id[versionAt] = servedVersion
	copy(id[secretAt:], name[:])
	copy(id[serverAt:checksumAt], address+"\x00"+job) // The name is only for people, so it may be cut short.
	return id.sealed(), nil
}

// IsShared reports whether the id names only an address, at which any job's ranks may turn up.
func (id ID) IsShared() bool {
	return id[versionAt] == servedVersion && jobName(id[secretAt:]) == nameOf("")
}

func (id ID) server() string {
	address, _, _ := bytes.Cut(id[serverAt:checksumAt], []byte{0})
	return string(address)
}

// JobName is empty unless the id is that of a named job at a server.
func (id ID) JobName() string {
	_, name, _ := bytes.Cut(id[serverAt:checksumAt], []byte{0})
	if id[versionAt] != servedVersion {
		return ""
	}
	return strings.ToValidUTF8(string(bytes.TrimRight(name, "\x00")), "")
}

func nameOf(job string) jobName {
	sum := sha256.Sum256([]byte(job))
	return jobName(sum[:])
}

// reserver is one rank's search for its job's rendezvous.
type reserver struct {
	Served
	name     jobName
	settings config.Settings
	hosts    bool    // this rank serves if nobody else does
	server   *Server // and it does
	refusals int     // in a row
}

// reserve tries until the init timeout, since the server may start after its ranks.
func reserve(ctx context.Context, id ID, rank int, settings config.Settings) (*Rendezvous, error) {
	b := &reserver{Served: servedAt(id.server(), settings), name: jobName(id[secretAt:]), settings: settings}
	b.hosts = rank == 0 && b.name == nameOf("")
	m := &Rendezvous{server: b.address, done: b.stop}
	limit := cmp.Or(settings.InitTimeout, math.MaxInt64)
	for start, pause := clock.Now(), time.Millisecond; ; pause = min(2*pause, pollInterval) {
		reserved, err := b.try(ctx, limit)
		var final *fault.Error
		switch {
		case err == nil:
			m.Secret = b.key.Derive("job", reserved.GetSalt())
			if reserved.GetLasting() {
				m.Served = b.Served
			}
			return m, nil
		case errors.As(err, &final):
		case !sleep(ctx, pause) || ctx.Err() != nil:
			final = interrupted(ctx.Err(), "waiting for the server at "+b.address)
		case clock.Since(start) > limit:
			final = fault.Wrap(fault.Timeout, err, "no server answered at %s within %s", b.address, seconds(limit))
		default:
			continue
		}
		b.stop()
		return nil, final
	}
}

func (b *reserver) stop() {
	if b.server != nil {
		b.server.Stop()
	}
}

// try returns a *fault.Error if trying again is of no use.
func (b *reserver) try(ctx context.Context, limit time.Duration) (*wire.Reservation, error) {
	at, err := resolveServer(b.address, b.settings)
	if err != nil {
		return nil, err
	}
	if b.hosts && b.server == nil {
		b.host(at)
	}
	ctx, cancel := clock.WithTimeout(ctx, min(handshake.Timeout, limit))
	defer cancel()
	c, err := b.dial(ctx)
	b.refusals++
	if !errors.Is(err, handshake.ErrRefused) {
		b.refusals = 0
	}
	if b.refusals > mostRefusals {
		return nil, refusedBy(b.address)
	}
	if err != nil {
		return nil, err
	}
	defer c.close()
	answer, err := wire.NewControlClient(c).Reserve(ctx, &wire.Job{Name: b.name[:]})
	return answer, errors.WithStack(err)
}

// resolveServer refuses an address that needs a token, if there is none.
func resolveServer(address string, settings config.Settings) (*net.TCPAddr, error) {
	at, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	return at, CheckExposure(at, settings)
}

// mostRefusals in a row are taken for a server that is just stopping, which hangs up too.
const mostRefusals = 3

func refusedBy(address string) *fault.Error {
	return fault.New(fault.InvalidUsage, "the server at %s refused this rank: it has another GOCCL_TOKEN, or is not goccl", address)
}

// host does nothing if the address is another host's, or is taken.
func (b *reserver) host(at *net.TCPAddr) {
	l, err := net.ListenTCP("tcp", at)
	if host, _, _ := net.SplitHostPort(b.address); err == nil && b.settings.Token != "" && net.ParseIP(host) == nil {
		_ = l.Close() // a host's own name often leads it to loopback, and others to another address
		l, err = net.ListenTCP("tcp", &net.TCPAddr{Port: at.Port})
	}
	if err == nil {
		b.server = serve(handshake.NewListener(l), b.settings, true)
	}
}
