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
	"goccl/internal/sharedmem"
)

// After the handshake the dialer sends one offer, and the listener answers with one that carries its endpoint page and its heap.
//
//	version, what is offered, the sender's address; descriptors alongside
const (
	version   = 2 // of this exchange, and of the layouts of endpointPage and segment
	offerSize = 2 + len(Address{})

	offersLink  = 'L' // the dialer's page, its heap and a segment
	offersBlock = 'B'
	offersPage  = 'H'
	offersNote  = 'N' // with one file or none; the note follows

	maxFiles       = 3
	maxConnections = 256 // connections being served; more wait in the listen queue
	exchangeLimit  = time.Minute
	retryAfter     = 5 * time.Millisecond
)

// offer is one message of the exchange.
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
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err := conn.WriteMsgUnix(append([]byte{version, kind}, e.address[:]...), rights, nil)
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
	want := map[byte]int{offersLink: 3, offersPage: 2, offersBlock: 1}[o.kind]
	switch {
	case n != offerSize || message[0] != version:
		err = errors.New("the peer's shared memory has another version")
	case len(o.files) != want && o.kind != offersNote:
		err = errors.New("the peer's shared memory did not arrive; is the limit on open files (ulimit -n) reached?")
	default:
		return o, nil
	}
	o.close()
	return offer{}, err
}

// beginExchange ties conn's life to ctx, and checks that the other end is this user's. The caller must call end, even after an
// error.
func beginExchange(ctx context.Context, conn *net.UnixConn) (end func(), err error) {
	disown := fork.OwnSocket(conn)
	// Unlike a deadline, this leaves readable an answer that has arrived. A peer may answer and exit, and its exit may end ctx.
	stop := context.AfterFunc(ctx, func() { _ = conn.CloseRead() })
	return func() {
		stop()
		disown()
		_ = conn.Close()
	}, handshake.CheckUser(conn, os.Geteuid())
}

// exchange connects to a peer, sends it one offer, and returns its answer.
func (e *Endpoint) exchange(
	ctx context.Context, to Address, secret handshake.Secret, kind byte, body []byte, files ...fork.File,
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
	end, err := beginExchange(ctx, conn)
	defer end()
	if err != nil {
		return offer{}, err
	}
	if err := handshake.Dial(conn, secret); err != nil {
		return offer{}, err
	}
	if err := e.write(conn, kind, files...); err != nil {
		return offer{}, err
	}
	if len(body) > 0 {
		if _, err := conn.Write(body); err != nil {
			return offer{}, errors.WithStack(err)
		}
	}
	answer, err := read(conn)
	if errors.Is(err, io.EOF) {
		err = errors.New("it did not take the memory; has it exited, or reached its limit on open files (ulimit -n) or on address space (ulimit -v)?")
	}
	return answer, err
}

// offerLink makes a link's memory and sends it to the peer.
func (e *Endpoint) offerLink(ctx context.Context, peer Address, secret handshake.Secret) (*link, error) {
	if peer == e.address {
		own, err := createUnshared(segmentSize)
		if err != nil {
			return nil, err
		}
		return newLink(e, own, loopback, e.page), nil
	}
	if err := e.CannotShare(); err != nil {
		return nil, err
	}
	shared, file, err := create("goccl-link", segmentSize)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	answer, err := e.exchange(ctx, peer, secret, offersLink, nil, e.pageFile, e.heapFile, file)
	if err != nil {
		shared.Unmap()
		return nil, err
	}
	defer answer.close()
	return e.assemble(shared, 0, answer.files[0], answer.files[1])
}

// assemble makes a link from its memory, and the peer's page and heap. It owns shared from now on, and unmaps it if it fails.
func (e *Endpoint) assemble(shared Memory, side int, peerPage, peerHeap fork.File) (*link, error) {
	mapping, err := attach(peerPage, pageSize)
	if err != nil {
		shared.Unmap()
		return nil, err
	}
	l := newLink(e, shared, side, (*endpointPage)(mapping.addr()))
	l.mappings = append(l.mappings, mapping)
	if l.peerHeap, err = sharedmem.NewView(peerHeap); err != nil {
		l.unmap()
		return nil, err
	}
	l.heapUsers.Store(1)
	return l, nil
}

// ShareControlBlock makes a communicator's control block: zeroed memory that it gives to every peer, which takes it with AwaitControlBlock.
// The caller unmaps it. On failure it also returns the index of the peer at fault, or -1.
func (e *Endpoint) ShareControlBlock(
	ctx context.Context, peers []Address, secret handshake.Secret, size int,
) (Memory, int, error) {
	block, file, err := create("goccl-control", size)
	if err != nil {
		return nil, -1, err
	}
	defer file.Close()
	for i, peer := range peers {
		if peer == e.address {
			continue
		}
		answer, err := e.exchange(ctx, peer, secret, offersBlock, nil, file)
		if err != nil {
			block.Unmap()
			return nil, i, err
		}
		answer.close()
	}
	return block, -1, nil
}

func (e *Endpoint) serve(ctx context.Context) {
	connections := make(chan struct{}, maxConnections)
	for ctx.Err() == nil {
		connections <- struct{}{}
		conn, err := e.listener.AcceptUnix()
		if err != nil { // closed, or out of descriptors for now
			<-connections
			if ctx.Err() == nil {
				time.Sleep(retryAfter)
			}
			continue
		}
		e.serving.Go(func() {
			defer func() {
				<-connections
				_ = recover() // the dialer sees the connection close, and reports that
			}()
			e.accept(ctx, conn)
		})
	}
}

// accept takes one offer. After any failure, including a wrong secret, it just closes the connection.
func (e *Endpoint) accept(ctx context.Context, conn *net.UnixConn) {
	defer clock.LimitIO(conn, exchangeLimit)()
	end, err := beginExchange(ctx, conn)
	defer end()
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
	if o.kind == offersNote {
		e.takeNote(conn, o, name)
		return
	}
	// The answer is sent under the lock, so that this end's Connect cannot return, and its process exit, before the dialer has
	// been answered.
	e.update(func() {
		taken := false
		switch o.kind {
		case offersLink:
			taken = e.takeLink(o)
		case offersBlock:
			taken = e.takeBlock(o, name)
		}
		if taken {
			_ = e.write(conn, offersPage, e.pageFile, e.heapFile) // without it the dialer fails, and that ends the communicator
		}
	})
}

func (e *Endpoint) takeLink(o offer) bool {
	old := e.links[o.from] // from a dialer that gave up before it read the answer
	if old != nil && old.users > 0 {
		return false
	}
	shared, err := attach(o.files[2], segmentSize)
	if err != nil {
		return false
	}
	l, err := e.assemble(shared, 1, o.files[0], o.files[1])
	if err != nil {
		return false
	}
	if old != nil {
		old.unmap()
	}
	e.links[o.from] = l
	return true
}

func (e *Endpoint) takeBlock(o offer, name handshake.Name) bool {
	box := e.inboxes[name]
	if box == nil || box.block != nil {
		return false
	}
	var err error
	box.block, err = attach(o.files[0], box.size)
	return err == nil
}
