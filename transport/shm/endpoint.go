package shm

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"net"
	"sync"
	"sync/atomic"

	"github.com/pkg/errors"

	"goccl/internal/fork"
	"goccl/internal/handshake"
	"goccl/internal/memfile"
	"goccl/internal/sharedmem"
	"goccl/transport"
)

// Address names an Endpoint to the processes in its network namespace.
type Address [16]byte

func (a Address) socket() *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: "@goccl-shm-" + hex.EncodeToString(a[:])}
}

// Endpoint is this process's end of its shared-memory links. Its methods are safe for concurrent use.
type Endpoint struct {
	address        Address
	page           *endpointPage
	pageMemory     Memory
	pageFile       fork.File
	heapFile       fork.File
	releaseHeap    func()
	cannotShare    error // if it is set, there is no pageFile
	watcher        watcher
	listener       *net.UnixListener
	disownListener func()
	keys           handshake.Keyring
	stopServing    context.CancelFunc
	serving        sync.WaitGroup
	listeners      sync.Map      // of notes, by handshake.Name
	reservedBytes  atomic.Uint64 // of large slots, on all links

	mu      sync.Mutex
	links   map[Address]*link // nil while this endpoint is dialling
	inboxes map[handshake.Name]*inbox
	changed chan struct{} // closed and replaced at each change of the maps
}

// inbox is where a communicator's control block arrives.
type inbox struct {
	size  int
	block Memory
}

// Open makes an endpoint with a new address. It may call onDeath, which must not block, as soon as a link is Dead.
func Open(onDeath func()) (*Endpoint, error) {
	e := &Endpoint{links: map[Address]*link{}, inboxes: map[handshake.Name]*inbox{}, changed: make(chan struct{})}
	_, _ = rand.Read(e.address[:]) // documented never to fail
	var err error
	if e.heapFile, e.releaseHeap, err = sharedmem.Open(); err != nil {
		return nil, err
	}
	e.cannotShare = memfile.Fits(int64(segmentSize))
	if e.cannotShare == nil {
		e.pageMemory, e.pageFile, err = create("goccl-endpoint", pageSize)
	} else {
		e.pageMemory, err = createUnshared(pageSize)
	}
	if err != nil {
		e.releaseHeap()
		return nil, err
	}
	e.listener, err = net.ListenUnix("unix", e.address.socket())
	if err != nil {
		e.closeMemory()
		return nil, errors.Wrap(err, "listening for shared memory")
	}
	e.disownListener = fork.OwnSocket(e.listener)
	e.page = (*endpointPage)(e.pageMemory.addr())
	e.startWatcher(onDeath)
	ctx, stop := context.WithCancel(context.Background())
	e.stopServing = stop
	e.serving.Go(func() { e.serve(ctx) })
	return e, nil
}

// Address is what peers pass to Connect.
func (e *Endpoint) Address() Address { return e.address }

// CannotShare says why the endpoint can link only to itself, or returns nil if it can link to others.
func (e *Endpoint) CannotShare() error {
	return cmp.Or(e.cannotShare, memfile.Fits(int64(segmentSize))) // the limit may have been lowered since Open
}

// Doorbell rings for all of the endpoint's links.
func (e *Endpoint) Doorbell() transport.Doorbell { return &e.page.doorbell }

// Close frees the endpoint and its links, which nobody may still use. Peers can read what was sent.
func (e *Endpoint) Close() {
	e.stopServing()
	e.disownListener()
	_ = e.listener.Close()
	e.serving.Wait()
	e.page.closed.Store(true)
	e.watcher.stop()
	for _, l := range e.links {
		l.unmap()
	}
	e.closeMemory()
}

func (e *Endpoint) closeMemory() {
	e.pageMemory.Unmap()
	e.pageFile.Close()
	e.releaseHeap()
}

// Admit accepts links, and one control block of the given size, from peers that know secret, until stop is called. Call it
// before they can learn the address.
func (e *Endpoint) Admit(secret handshake.Secret, blockSize int) (stop func()) {
	name, box := secret.Name(), &inbox{size: blockSize}
	e.update(func() { e.inboxes[name] = box })
	remove := e.keys.Add(secret)
	return func() {
		remove()
		e.update(func() {
			delete(e.inboxes, name)
			if box.block != nil {
				box.block.Unmap()
			}
		})
	}
}

// Connect returns the link to peer, which may be this endpoint. Both ends must call it, as the lower address dials.
// There is one link to a peer, shared by all who ask; it lasts as long as both endpoints, so that the two never
// disagree about its state.
func (e *Endpoint) Connect(ctx context.Context, peer Address, secret handshake.Secret) (transport.Link, error) {
	var l *link
	err := e.await(ctx, func() bool {
		var known bool
		l, known = e.links[peer]
		if l != nil {
			l.users++
			return true
		}
		dial := !known && bytes.Compare(e.address[:], peer[:]) <= 0
		if dial {
			e.links[peer] = nil
		}
		return dial
	})
	if err != nil {
		return nil, err
	}
	if l != nil {
		return l, nil
	}
	l, err = e.offerLink(ctx, peer, secret)
	if err != nil {
		e.update(func() { delete(e.links, peer) })
		return nil, err
	}
	l.users = 1
	e.update(func() { e.links[peer] = l })
	e.watcher.peersChanged()
	return l, nil
}

// AwaitControlBlock returns the control block that a peer sends with ShareControlBlock. The caller unmaps it.
func (e *Endpoint) AwaitControlBlock(ctx context.Context, secret handshake.Secret) (block Memory, err error) {
	name := secret.Name()
	err = e.await(ctx, func() bool {
		if box := e.inboxes[name]; box != nil {
			block, box.block = box.block, nil
		}
		return block != nil
	})
	return block, err
}

// release drops a user of l, and frees every unused link whose peer will not come back. While peers are admitted, an
// unused link may be one that Connect is about to ask for.
func (e *Endpoint) release(l *link) {
	e.mu.Lock()
	defer e.mu.Unlock()
	l.users--
	if l.users > 0 && l.peer != e.page || len(e.inboxes) > 0 {
		return
	}
	for address, other := range e.links {
		if other != nil && other.users == 0 && (other.peer.closed.Load() || other.Dead()) {
			other.unmap()
			delete(e.links, address)
		}
	}
}

// update changes the maps under the lock, and wakes those who wait for a change.
func (e *Endpoint) update(change func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	links := len(e.links)
	change()
	if len(e.links) != links {
		e.watcher.peersChanged()
	}
	close(e.changed)
	e.changed = make(chan struct{})
}

// await calls ready under the lock until it is true. It looks once more after ctx ends, because a peer may deliver
// and then leave at once.
func (e *Endpoint) await(ctx context.Context, ready func() bool) error {
	for {
		ended := context.Cause(ctx)
		e.mu.Lock()
		done, changed := ready(), e.changed
		e.mu.Unlock()
		if done {
			return nil
		}
		if ended != nil {
			return ended
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}
