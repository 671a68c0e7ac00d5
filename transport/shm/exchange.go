package shm

import (
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/clock"
	"goccl/internal/fork"
	"goccl/internal/handshake"
)

// After the handshake the dialer sends one offer, and the listener answers with one that carries its home page.
//
//	version, what is offered, the sender's address; descriptors alongside
const (
	version   = 1 // of this exchange, and of the layouts of home and segment
	offerSize = 2 + len(Address{})

	offersLink  = 'L' // the dialer's home and a segment
	offersBoard = 'B'
	offersHome  = 'H'

	maxFiles    = 2
	maxVisitors = 256 // connections being served; more wait in the listen queue
	visitLimit  = time.Minute
	retryAfter  = 5 * time.Millisecond
)

type offer struct {
	kind  byte
	from  Address
	files []fork.File
}

func (o offer) close() {
	for _, f := range o.files {
		f.Close()
	}
}

func (e *Endpoint) write(conn *net.UnixConn, kind byte, files ...fork.File) error {
	fds := make([]int, len(files))
	for i, f := range files {
		fds[i] = f.FD
	}
	_, _, err := conn.WriteMsgUnix(append([]byte{version, kind}, e.address[:]...), unix.UnixRights(fds...), nil)
	return errors.Wrap(err, "sending shared memory")
}

// read returns an offer with the right number of files, which the caller closes.
func read(conn *net.UnixConn) (offer, error) {
	var o offer
	message, control := make([]byte, offerSize), make([]byte, unix.CmsgSpace(4*maxFiles))
	n, controlLen, _, _, err := conn.ReadMsgUnix(message, control)
	if err == nil && n == 0 {
		err = io.EOF
	}
	if err != nil {
		return o, errors.Wrap(err, "receiving shared memory")
	}
	parts, _ := unix.ParseSocketControlMessage(control[:controlLen]) // a fault shows as missing files
	for i := range parts {
		fds, _ := unix.ParseUnixRights(&parts[i])
		for _, fd := range fds {
			o.files = append(o.files, fork.Adopt(fd))
		}
	}
	o.kind, o.from = message[1], Address(message[2:])
	want := 1
	if o.kind == offersLink {
		want = 2
	}
	switch {
	case n != offerSize || message[0] != version:
		err = errors.New("the peer's shared memory has another version")
	case len(o.files) != want:
		err = errors.New("the peer's shared memory did not arrive; is the limit on open files (ulimit -n) reached?")
	default:
		return o, nil
	}
	o.close()
	return offer{}, err
}

// visit ties conn's life to ctx and checks who is at the other end. Call leave in any case.
func visit(ctx context.Context, conn *net.UnixConn) (leave func(), err error) {
	disown := fork.OwnSocket(conn)
	// Unlike a deadline, this leaves an answer readable: a peer may give it, finish, and by leaving end ctx.
	stop := context.AfterFunc(ctx, func() { _ = conn.CloseRead() })
	return func() {
		stop()
		disown()
		_ = conn.Close()
	}, handshake.CheckUser(conn, os.Geteuid())
}

// deliver makes one offer and returns the answer.
func (e *Endpoint) deliver(
	ctx context.Context, to Address, secret handshake.Secret, kind byte, files ...fork.File,
) (_ offer, err error) {
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
	}()
	conn, err := net.DialUnix("unix", nil, to.socket())
	for errors.Is(err, syscall.EAGAIN) && ctx.Err() == nil { // its listen queue is full
		time.Sleep(retryAfter)
		conn, err = net.DialUnix("unix", nil, to.socket())
	}
	if err != nil {
		return offer{}, errors.WithStack(err)
	}
	leave, err := visit(ctx, conn)
	defer leave()
	if err != nil {
		return offer{}, err
	}
	if err := handshake.Dial(conn, secret); err != nil {
		return offer{}, err
	}
	if err := e.write(conn, kind, files...); err != nil {
		return offer{}, err
	}
	answer, err := read(conn)
	if errors.Is(err, io.EOF) {
		err = errors.New("it did not take the memory; has it exited, or reached its limit on open files (ulimit -n) or on address space (ulimit -v)?")
	}
	return answer, err
}

func (e *Endpoint) offerLink(ctx context.Context, peer Address, secret handshake.Secret) (*link, error) {
	if peer == e.address {
		own, err := createUnshared(segmentSize)
		if err != nil {
			return nil, err
		}
		return newLink(e, own, loopback, e.home), nil
	}
	if err := e.CannotShare(); err != nil {
		return nil, err
	}
	shared, file, err := create("goccl-link", segmentSize)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	answer, err := e.deliver(ctx, peer, secret, offersLink, e.homeFile, file)
	if err != nil {
		shared.Unmap()
		return nil, err
	}
	defer answer.close()
	return e.assemble(shared, 0, answer.files[0])
}

// assemble takes over shared, also when it fails.
func (e *Endpoint) assemble(shared Memory, side int, peerHome fork.File) (*link, error) {
	page, err := attach(peerHome, homeSize)
	if err != nil {
		shared.Unmap()
		return nil, err
	}
	l := newLink(e, shared, side, (*home)(page.addr()))
	l.mappings = append(l.mappings, page)
	return l, nil
}

// ShareBoard makes zeroed memory and gives it to every peer, which takes it with AwaitBoard. The caller unmaps it. On
// failure it also returns the index of the peer at fault, or -1.
func (e *Endpoint) ShareBoard(
	ctx context.Context, peers []Address, secret handshake.Secret, size int,
) (Memory, int, error) {
	board, file, err := create("goccl-board", size)
	if err != nil {
		return nil, -1, err
	}
	defer file.Close()
	for i, peer := range peers {
		if peer == e.address {
			continue
		}
		answer, err := e.deliver(ctx, peer, secret, offersBoard, file)
		if err != nil {
			board.Unmap()
			return nil, i, err
		}
		answer.close()
	}
	return board, -1, nil
}

func (e *Endpoint) serve(ctx context.Context) {
	seats := make(chan struct{}, maxVisitors)
	for ctx.Err() == nil {
		seats <- struct{}{}
		conn, err := e.listener.AcceptUnix()
		if err != nil { // closed, or out of descriptors for now
			<-seats
			if ctx.Err() == nil {
				time.Sleep(retryAfter)
			}
			continue
		}
		e.serving.Go(func() {
			defer func() {
				<-seats
				_ = recover() // the dialer sees the connection close, and reports that
			}()
			e.accept(ctx, conn)
		})
	}
}

// accept takes one offer. A stranger, or any failure, just gets the connection closed.
func (e *Endpoint) accept(ctx context.Context, conn *net.UnixConn) {
	defer clock.LimitIO(conn, visitLimit)()
	leave, err := visit(ctx, conn)
	defer leave()
	if err != nil {
		return
	}
	name, err := e.keys.Accept(conn)
	if err != nil || e.cannotShare != nil {
		return
	}
	o, err := read(conn)
	if err != nil {
		return
	}
	defer o.close()
	// Answering under the lock makes it one event with the arrival: neither end can finish and leave before the other
	// has what it needs.
	e.update(func() {
		if o.kind == offersLink && e.takeLink(o) || o.kind == offersBoard && e.takeBoard(o, name) {
			_ = e.write(conn, offersHome, e.homeFile) // without it the dialer fails, and that ends the communicator
		}
	})
}

func (e *Endpoint) takeLink(o offer) bool {
	old := e.links[o.from] // from a dialer that gave up before it read the answer
	if old != nil && old.users > 0 {
		return false
	}
	shared, err := attach(o.files[1], segmentSize)
	if err != nil {
		return false
	}
	l, err := e.assemble(shared, 1, o.files[0])
	if err != nil {
		return false
	}
	if old != nil {
		old.unmap()
	}
	e.links[o.from] = l
	return true
}

func (e *Endpoint) takeBoard(o offer, name handshake.Name) bool {
	box := e.boards[name]
	if box == nil || box.board != nil {
		return false
	}
	var err error
	box.board, err = attach(o.files[0], box.size)
	return err == nil
}
