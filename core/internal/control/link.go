package control

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"net"
	"slices"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"goccl/core/internal/control/wire"
	"goccl/internal/handshake"
)

const nonceSize = 16

// link is a stream of frames to and from another node. It may end at any time, losing frames, and that says nothing
// about the other node: only a refused dial does. The node's lock guards it.
type link struct {
	peer   *peer
	dialed bool // by us
	// Frames prove a secret by signing these. They hold both ends' nonces, and differ by direction.
	ourToken, theirToken []byte
	close                context.CancelFunc

	outbox *wire.Batch   // nil if there is nothing to send
	wake   chan struct{} // has a token when outbox is not nil
}

type stream interface {
	Send(*wire.Batch) error
	Recv() (*wire.Batch, error)
}

// pending returns the batch that will be sent next.
func (l *link) pending() *wire.Batch {
	if l.outbox == nil {
		l.outbox = &wire.Batch{}
		notify(l.wake)
	}
	return l.outbox
}

// post queues f, with proof of j's secret unless j is nil.
func (l *link) post(j *job, f *wire.Frame) {
	if j != nil {
		f.Job, f.Proof = j.name[:], prove(j.secret, l.ourToken)
	}
	batch := l.pending()
	batch.Frames = append(batch.Frames, f)
}

func (l *link) proves(j *job, f *wire.Frame) bool {
	return hmac.Equal(f.GetProof(), prove(j.secret, l.theirToken))
}

func prove(secret handshake.Secret, token []byte) []byte {
	mac := hmac.New(sha256.New, secret[:])
	mac.Write(token)
	return mac.Sum(nil)
}

func (n *node) hello() *wire.Hello {
	nonce := make([]byte, nonceSize)
	_, _ = rand.Read(nonce) // documented never to fail
	return &wire.Hello{Node: n.self.node[:], Nonce: nonce}
}

// exchangeHellos returns the hello of the other end.
func (n *node) exchangeHellos(s stream, ours *wire.Hello) (*wire.Hello, error) {
	if err := s.Send(&wire.Batch{Hello: ours}); err != nil {
		return nil, errors.Wrap(err, "sending a hello")
	}
	return n.receiveHello(s)
}

func (n *node) receiveHello(s stream) (*wire.Hello, error) {
	batch, err := s.Recv()
	if err != nil {
		return nil, errors.Wrap(err, "waiting for a hello")
	}
	theirs := batch.GetHello()
	if len(theirs.GetNode()) != len(nodeID{}) || len(theirs.GetNonce()) != nonceSize || nodeID(theirs.GetNode()) == n.self.node {
		return nil, status.Error(codes.InvalidArgument, "expected a hello")
	}
	return theirs, nil
}

// newLink takes the nonces of the two hellos.
func newLink(dialed bool, ours, theirs []byte) *link {
	role := map[bool][]byte{true: []byte("link dialer"), false: []byte("link listener")}
	return &link{
		dialed: dialed, wake: make(chan struct{}, 1),
		ourToken: slices.Concat(role[dialed], ours, theirs), theirToken: slices.Concat(role[!dialed], theirs, ours),
	}
}

// Link serves a link or an exit watch that another node dialed.
func (s service) Link(stream wire.Control_LinkServer) (err error) {
	n, c := s.node, callerOf(stream.Context())
	defer n.recoverPanic(&err)
	theirs, err := n.receiveHello(stream)
	if err != nil {
		return err
	}
	if theirs.GetExitWatch() {
		c.resetOnClose() // before the dialer has our hello, and so begins to watch
	}
	ours, other := n.hello(), nodeID(theirs.GetNode())
	if err := stream.Send(&wire.Batch{Hello: ours}); err != nil {
		return errors.Wrap(err, "sending a hello")
	}
	ctx, cancel := context.WithCancel(n.ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = c.Close() })
	if theirs.GetExitWatch() {
		n.keepExitWatch(other, false, c, stream, cancel)
		return nil
	}
	defer c.steps.Store(0)
	c.endIfUnacknowledged()
	l := newLink(false, ours.GetNonce(), theirs.GetNonce())
	l.close = cancel
	n.locked(func() { n.linkUp(n.peer(other), l) })
	n.run(ctx, l, watchedStream{stream, c})
	return nil
}

const unacknowledgedLimit = 2 * time.Second

// endIfUnacknowledged lets a link be dialed again by another route when its cable is lost. A stopped process keeps its links, since its
// kernel still acknowledges.
func (c *caller) endIfUnacknowledged() {
	if socket, ok := c.socket.(*net.TCPConn); ok {
		if raw, err := socket.SyscallConn(); err == nil { // If this fails, the socket is closed already.
			_ = raw.Control(func(fd uintptr) {
				_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(unacknowledgedLimit.Milliseconds()))
			})
		}
	}
}

// watchedStream shows its connection whether messages are still being taken.
type watchedStream struct {
	stream
	caller *caller
}

func (w watchedStream) Recv() (*wire.Batch, error) {
	w.caller.steps.Add(1)
	defer w.caller.steps.Add(1)
	return w.stream.Recv()
}

// openLink makes a link of c, which it closes when the link ends or cannot be made.
func (n *node) openLink(c *client, p *peer) error {
	ctx, cancel := context.WithCancel(n.ctx)
	n.spawn(func() {
		<-ctx.Done()
		c.close()
	})
	s, err := wire.NewControlClient(c).Link(ctx)
	if err != nil {
		cancel()
		return errors.Wrap(err, "opening a link")
	}
	ours := n.hello()
	theirs, err := n.exchangeHellos(s, ours)
	if err == nil && nodeID(theirs.GetNode()) != p.id {
		err = errNoListener // another process of the job has its port now
	}
	if err != nil {
		cancel()
		return err
	}
	c.end.endIfUnacknowledged()
	l := newLink(true, ours.GetNonce(), theirs.GetNonce())
	l.close = cancel
	n.locked(func() { n.linkUp(p, l) })
	n.spawn(func() { n.run(ctx, l, s) })
	return nil
}

// loopBack links the node to itself, for ranks of one communicator that share a process.
func (n *node) loopBack(p *peer) {
	ctx, cancel := context.WithCancel(n.ctx)
	l := &link{peer: p, close: cancel, wake: make(chan struct{}, 1)}
	p.link = l
	n.spawn(func() {
		n.write(ctx, l, func(batch *wire.Batch) error {
			n.locked(func() { n.receive(l, batch) })
			return nil
		})
	})
}

// run moves batches until the link ends.
func (n *node) run(ctx context.Context, l *link, s stream) {
	defer n.locked(func() { n.linkDown(l) })
	n.spawn(func() { n.write(ctx, l, s.Send) })
	for {
		batch, err := s.Recv()
		if err != nil {
			return
		}
		n.locked(func() { n.receive(l, batch) })
	}
}

// write leaves a failed link for its reader to end, once that has read all there is.
func (n *node) write(ctx context.Context, l *link, send func(*wire.Batch) error) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-l.wake:
		}
		var batch *wire.Batch
		n.locked(func() { batch, l.outbox = l.outbox, nil })
		if send(batch) != nil {
			return
		}
	}
}

// arrival is a frame and the link that brought it.
type arrival struct {
	link  *link
	frame *wire.Frame
}

func (n *node) receive(l *link, batch *wire.Batch) {
	l.peer.silence = 0
	if batch.GetPing() {
		l.pending()
	}
	for _, f := range batch.GetFrames() {
		l.peer.busy = true
		n.dispatch(l, f)
	}
}

// dispatch gives a frame to its group, keeps it for a rank that is still joining, or answers that the rank is absent.
func (n *node) dispatch(l *link, f *wire.Frame) {
	if len(f.GetJob()) != len(handshake.Name{}) || n.stopping() {
		return
	}
	j := n.jobs[handshake.Name(f.GetJob())]
	var g *Group
	if j != nil {
		g = j.groups[int(f.GetTo())]
	}
	switch {
	case j != nil && !l.proves(j, f):
		if g != nil && f.GetAbsent() && g.livesAt(int(f.GetFrom()), l.peer.id) {
			n.verifyAbsence(g, int(f.GetFrom()))
		}
	case g != nil:
		g.receive(l, f)
	case j != nil && j.joining > 0:
		j.early = append(j.early, arrival{l, f})
	case !f.GetAbsent():
		absent := &wire.Frame_Absent{Absent: true}
		l.post(j, &wire.Frame{Job: f.GetJob(), From: f.GetTo(), To: f.GetFrom(), Body: absent})
	}
}
