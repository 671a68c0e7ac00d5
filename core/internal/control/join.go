package control

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/pkg/errors"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"goccl/core/internal/config"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/handshake"
	"goccl/internal/random"
)

// Limits on Params.
const (
	MaxRanks    = 1 << 16
	MaxPeerInfo = 1 << 10

	maxHostID = 1 << 10
)

// outcomeLimit is how long a rank whose init timeout has passed waits to be told who is missing.
const outcomeLimit = 2 * time.Second

// Params is what a rank brings to Join.
type Params struct {
	Rank, Size int
	PeerInfo   []byte // opaque, for the other ranks
	Release    string // goccl's version; ranks that differ in it are refused
	Settings   config.Settings
	Served     Served // the server at which the job has met, if any
	Log        *zap.Logger
	Handler    Handler
}

func (p *Params) check() error {
	switch {
	case p.Size < 1 || p.Size > MaxRanks:
		return fault.New(fault.InvalidArgument, "a communicator has 1 to %d ranks, not %d", MaxRanks, p.Size)
	case p.Rank < 0 || p.Rank >= p.Size:
		return fault.New(fault.InvalidArgument, "rank %d is not between 0 and %d", p.Rank, p.Size-1)
	case len(p.PeerInfo) > MaxPeerInfo:
		return fault.New(fault.InvalidArgument, "a rank's peer info has at most %d bytes, not %d", MaxPeerInfo, len(p.PeerInfo))
	case len(p.Settings.HostID) > maxHostID:
		return fault.New(fault.InvalidArgument, "NCCL_HOSTID has at most %d bytes, not %d", maxHostID, len(p.Settings.HostID))
	case p.Handler == nil:
		return fault.New(fault.InvalidArgument, "a rank needs a handler")
	}
	return nil
}

// Rendezvous is where the ranks of a communicator are about to meet. It serves one Join.
type Rendezvous struct {
	Secret  handshake.Secret  // what the communicator's connections must prove
	Served  Served            // zero unless it is at a `goccl serve`
	Launch  map[string]string // the launcher's variables that tell this rank's job from others, if those could come here too
	Purpose Purpose           // words the advice after a timeout
	Reached bool              // Join found the rendezvous

	at     endpoint // the rendezvous of an id
	server string   // or the address of one that has a reservation
	parent *Group   // or a communicator that the ranks are already in
	ranks  []int    // their numbers there
	done   func()
}

// Purpose is what the ranks of a rendezvous have come for, in the words of the advice that follows a timeout. The zero value is for
// ranks that start with a unique id.
type Purpose struct {
	Action  string // completes "Check that every rank"
	Setting string // the one that limits the wait
}

var sameCall = Purpose{Action: "makes this call"}

// TimeoutSetting names the setting that limits the wait.
func (p Purpose) TimeoutSetting() string { return cmp.Or(p.Setting, "GOCCL_INIT_TIMEOUT") }

// explain returns the error of an outcome that has a failure.
func (p Purpose) explain(outcome *wire.Outcome) *fault.Error {
	err := outcome.GetFailure().Decode()
	if outcome.GetRanksMissing() {
		err.Message += fmt.Sprintf(" Check that every rank %s, or raise %s.", cmp.Or(p.Action, "starts with the same unique id"), p.TimeoutSetting())
	}
	return err
}

// Open returns id's rendezvous. For a served id it waits for the server, and honours ctx as Join does.
func (id ID) Open(ctx context.Context, rank int, settings config.Settings) (*Rendezvous, error) {
	if err := id.Check(); err != nil {
		return nil, err
	}
	if id[versionAt] == servedVersion {
		return reserve(ctx, id, rank, settings)
	}
	if err := id.checkToken(settings.Token); err != nil {
		return nil, err
	}
	return &Rendezvous{Secret: secretOf(id.random(), settings.Token), at: id.endpoint()}, nil
}

// Close follows Open, whether or not Join does.
func (m *Rendezvous) Close() {
	if m.done != nil {
		m.done()
	}
}

// Join returns when all ranks have joined. It honours ctx.Done, and also calls ctx.Err every 100 ms, on the calling
// goroutine only. The caller must Leave the group.
func (m *Rendezvous) Join(ctx context.Context, p Params) (*Group, error) {
	return thisProcess.joinAt(ctx, m, p)
}

func (p *process) joinAt(ctx context.Context, m *Rendezvous, params Params) (*Group, error) {
	if err := params.check(); err != nil {
		return nil, err
	}
	params.Log = cmp.Or(params.Log, zap.NewNop())
	v := &joiner{Rendezvous: m, Params: params, budget: cmp.Or(params.Settings.InitTimeout, math.MaxInt64)}
	if err := p.withNode(params.Settings, func(n *node) {
		v.node, v.job = n, n.job(m.Secret)
		v.job.joining++
	}); err != nil {
		return nil, err
	}
	n := v.node
	members, err := v.fetchMembers(ctx)
	if err != nil {
		v.letOthersHear(err)
	}
	var g *Group
	n.locked(func() {
		if err == nil {
			g, err = newGroup(n, v.job, params, members)
		}
		if err == nil {
			g.overlay.allPresent = m.parent != nil
		}
		m.Reached = v.stream != nil
		early := v.job.early
		v.job.early = nil
		v.job.joining--
		for _, a := range early {
			n.dispatch(a.link, a.frame)
		}
		n.release(v.job)
	})
	if err != nil {
		n.awaitStopped()
		return nil, err
	}
	if err := v.awaitStart(ctx, g); err != nil {
		return nil, err
	}
	params.Log.Debug("joined a communicator", zap.Int("rank", params.Rank), zap.Int("size", params.Size))
	return g, nil
}

// joiner is one rank's call on a rendezvous.
type joiner struct {
	*Rendezvous
	Params
	node   *node
	job    *job
	budget time.Duration // what is left of the init timeout

	sending sync.Mutex // held to send on stream, or to close it

	// The node's lock guards these.
	stream  wire.Control_JoinClient // set once the claim is sent
	outcome *wire.Outcome
	host    *wire.Claim // a rank in the rendezvous's process, if we know of one
	lastErr error       // why there is no connection to the rendezvous
}

// fetchMembers returns the table of members.
func (v *joiner) fetchMembers(ctx context.Context) ([]*wire.Member, error) {
	n := v.node
	if v.parent != nil {
		return v.parent.joinSubRendezvous(ctx, v.job.name, v.ranks, v.claim(), &v.budget)
	}
	call, hangUp := context.WithCancel(n.ctx)
	defer hangUp()
	n.spawn(func() {
		outcome := refusal(fault.New(fault.Internal, "internal error while joining, please report it"))
		defer n.locked(func() {
			v.outcome = outcome
			v.job.changed.signal()
		})
		outcome = v.call(call)
	})
	decided := func() bool { return v.outcome != nil }
	err := n.await(ctx, &v.job.changed, &v.budget, decided)
	if errors.Is(err, errExpired) && v.tell(&wire.JoinRequest{Step: &wire.JoinRequest_Expired{Expired: true}}) {
		v.budget = outcomeLimit
		err = n.await(ctx, &v.job.changed, &v.budget, decided)
	}
	switch {
	case errors.Is(err, errExpired):
		silence := fault.New(fault.Timeout, "%s did not answer within %s at %s",
			v.maker(), seconds(v.Settings.InitTimeout), v.address())
		n.locked(func() {
			if v.lastErr != nil {
				silence.Message += ": " + v.lastErr.Error()
			}
		})
		return nil, silence
	case err != nil:
		if v.tell(&wire.JoinRequest{Step: &wire.JoinRequest_Withdrawn{Withdrawn: true}}) {
			n.awaitAtMost(&v.job.changed, flushLimit, decided)
		}
		return nil, interrupted(err, "waiting for the other ranks to join")
	case v.outcome.GetFailure() != nil:
		return nil, v.Purpose.explain(v.outcome)
	}
	return v.outcome.GetMembers(), nil
}

// tell reports whether the rendezvous has our claim and may get the request.
func (v *joiner) tell(request *wire.JoinRequest) bool {
	var stream wire.Control_JoinClient
	v.node.locked(func() { stream = v.stream })
	if stream != nil {
		v.sending.Lock()
		defer v.sending.Unlock()
		_ = stream.Send(request) // if the stream has ended, its outcome says why
	}
	return stream != nil
}

// call takes this rank's claim to the rendezvous, and returns the outcome. A connection that breaks says nothing about the
// process at its other end, so the rank connects again. Only the answer to that can show that the process is gone.
func (v *joiner) call(ctx context.Context) *wire.Outcome {
	n := v.node
	if len(v.routes()) == 0 {
		return refusal(fault.New(fault.System, "the unique id was made on %s", v.address()))
	}
	id := random.Uint64()
	pause := time.Millisecond
	d := dialing{secret: v.job.secret}
	var next *client // the connection with which standBy has replaced a silent one
	defer func() {
		if next != nil {
			next.close()
		}
	}()
	for attempt := uint32(0); ; attempt++ {
		c := next
		if c == nil {
			var err error
			c, err = n.reach(ctx, v.routes(), d, func(err error) bool {
				n.locked(func() { v.lastErr = err })
				return true
			})
			if err != nil {
				return refusal(v.unreachable(err, attempt > 0))
			}
		}
		claim := v.claim()
		claim.Joiner, claim.Attempt = id, attempt
		stopStandingBy := n.standBy(ctx, c, v.routes(), d)
		outcome, err := v.submit(ctx, c, claim)
		next = stopStandingBy()
		c.close()
		if err == nil {
			return outcome
		}
		if code := status.Code(err); code == codes.InvalidArgument || code == codes.ResourceExhausted {
			return refusal(fault.Wrap(fault.Internal, err, "the rendezvous cannot take this rank's claim"))
		}
		v.Log.Debug("lost the connection to the rendezvous", zap.Error(err))
		n.locked(func() { v.lastErr = errors.Wrap(err, "the connection broke") })
		if next == nil {
			sleep(ctx, pause) // if ctx has ended, the next dial says so
			pause = min(2*pause, time.Second)
		}
	}
}

// submit sends a claim over one connection, and waits for the outcome.
func (v *joiner) submit(ctx context.Context, c *client, claim *wire.Claim) (*wire.Outcome, error) {
	stream, err := wire.NewControlClient(c).Join(ctx)
	if err != nil {
		return nil, err
	}
	_ = stream.Send(&wire.JoinRequest{Step: &wire.JoinRequest_Claim{Claim: claim}}) // Recv reports failure
	v.node.locked(func() { v.stream, v.lastErr = stream, nil })
	for {
		outcome, err := stream.Recv()
		if err != nil {
			return nil, err
		}
		if outcome.GetHost() == nil {
			v.confirm(c, stream)
			return outcome, nil
		}
		v.node.locked(func() { v.host = outcome.GetHost() })
	}
}

// confirm tells the rendezvous that the outcome has arrived, so that it does not wait for this rank to connect again.
func (v *joiner) confirm(c *client, stream wire.Control_JoinClient) {
	if !canBreak(c.socket) {
		return
	}
	v.sending.Lock()
	_ = stream.CloseSend() // if it is lost, the rendezvous only lasts a little longer
	v.sending.Unlock()
	// gRPC writes in the background, so wait for the reply, or for long enough.
	defer time.AfterFunc(flushLimit, func() { _ = c.socket.Close() }).Stop()
	_, _ = stream.Recv()
}

// unreachable explains an error from reach. wasConnected says that an earlier connection to the rendezvous has broken.
func (v *joiner) unreachable(err error, wasConnected bool) *fault.Error {
	stopped, refused := errors.Is(err, errNoListener), errors.Is(err, handshake.ErrRefused)
	switch {
	case stopped && wasConnected:
		return fault.New(fault.RankLost, "%s exited before all ranks had joined", v.maker())
	case refused && wasConnected:
		return fault.New(fault.RankLost, "the connection to the rendezvous at %s broke, and %s no longer serves it",
			v.address(), v.maker())
	case v.server != "":
		return fault.Wrap(fault.RankLost, err, "the server at %s has stopped, or has forgotten the job", v.server)
	case refused && v.Settings.Token != "":
		return fault.New(fault.InvalidUsage, "the unique id was made with another GOCCL_TOKEN than this rank's, "+
			"or has been used already, or has expired")
	case refused:
		return idSpent()
	case stopped:
		return fault.New(fault.RankLost, "nothing serves the unique id at %s: "+
			"the process that made it has exited, or the id has been used already", v.address())
	default:
		return fault.Wrap(fault.System, err, "cannot reach the process that made the unique id")
	}
}

func (v *joiner) claim() *wire.Claim {
	n := v.node
	return &wire.Claim{
		Protocol: protocol, Release: strings.ToValidUTF8(v.Release, "?"), Rank: uint32(v.Rank), Size: uint32(v.Size),
		TimeoutNs: int64(v.Settings.InitTimeout), Launch: v.Launch,
		Member: &wire.Member{
			Host: []byte(n.hostName), HostId: []byte(cmp.Or(v.Settings.HostID, n.kernel)), Pid: int64(os.Getpid()),
			Endpoint: n.self.marshal(math.MaxInt), PeerInfo: v.PeerInfo,
		},
	}
}

func (v *joiner) maker() (name string) {
	if v.server != "" {
		return "the server"
	}
	name = "the process that made the unique id"
	v.node.locked(func() {
		if v.host != nil {
			name = claimant(v.host) + ", which made the unique id,"
		}
	})
	return name
}

func (v *joiner) routes() []route {
	if v.server != "" {
		return []route{{network: "tcp", address: v.server}}
	}
	return v.at.routes(v.node.self.Address)
}

func (v *joiner) address() string { return describeRoutes(v.routes()) }

// letOthersHear delays a failed Join in the process that serves the rendezvous, since that process may be about to
// exit. A mismatch is found as soon as two ranks have come, so then it also waits a little for the rest.
func (v *joiner) letOthersHear(err error) {
	// A coordinator that dies may have given some ranks the table. They should hear of that before they find this one absent.
	if v.parent != nil && errors.Is(err, fault.RankLost) {
		time.Sleep(2 * finalStatusGrace)
	}
	limit, mismatch := flushLimit, errors.Is(err, fault.Mismatch)
	if mismatch {
		limit = time.Second
	}
	v.node.awaitAtMost(&v.job.changed, limit, func() bool {
		r := v.job.rendezvous
		return r == nil || r.present == 0 && !mismatch
	})
}

// awaitStart waits until this process could exit without anyone mistaking why: its neighbours have heard from it, and
// its rendezvous, if it serves one, is not needed any more. If that fails, g is left.
func (v *joiner) awaitStart(ctx context.Context, g *Group) error {
	n := v.node
	v.budget = max(v.budget, outcomeLimit)
	err := n.await(ctx, &v.job.changed, &v.budget, func() bool {
		return g.overlay.failed || g.overlay.allPresent || v.job.rendezvous == nil && g.overlay.confirmed(1)
	})
	if err == nil {
		return nil
	}
	cause := interrupted(err, "waiting for the other ranks to start")
	if errors.Is(err, errExpired) {
		name, reachedBy := g.unstartedRank()
		cause = fault.New(fault.Timeout, "%s joined, but did not start within %s%s",
			name, seconds(v.Settings.InitTimeout), reachedBy)
	}
	g.Fail(cause)
	g.Leave(nil)
	return cause
}

func interrupted(cause error, doing string) *fault.Error {
	code := fault.Aborted
	if errors.Is(cause, context.DeadlineExceeded) {
		code = fault.Timeout
	}
	return fault.Wrap(code, cause, "stopped %s", doing)
}
