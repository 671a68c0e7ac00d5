package collnet

import (
	"context"
	"slices"
	"sync"

	"goccl/core/internal/fault"
	"goccl/core/internal/host"
	"goccl/core/internal/plan"
)

var _ host.Reducer = (*Client)(nil)

// Client is one member's way to have the tiles of one kind of memory summed. Its methods are safe for concurrent use.
type Client struct {
	*Servers
	terms
	members
	memory  Memory
	depth   int         // the most tiles that a lane has under way
	failure fault.Latch // of the members' messages

	ctx     context.Context // ends at Close
	cancel  context.CancelFunc
	start   sync.Once
	summing sync.WaitGroup // the goroutines of sumAmongMembers
	done    chan struct{}  // is closed when run has returned, or will never begin
	changed chan struct{}  // has a value when wanted or leaving has changed

	// The engine's lock is taken before mu, so nothing sends a message to a member while it holds mu.
	mu       sync.Mutex
	lanes    [plan.MostLanes]*lane
	ready    []*frame       // results that the executor has yet to take
	dispatch func(f *frame) // takes an input without blocking; nil between epochs
	atServer bool           // dispatch leads to servers
	wanted   uint64         // the latest epoch that another member has begun
	leaving  bool
}

// lane has the tiles that may be needed again. Tile i lies at i % depth.
type lane struct {
	submitted, received uint64
	inputs              []*frame // from received to submitted
	results             []*frame // the latest ones before received
	early               []*frame // results that have overtaken the one at received
}

func (s *Servers) newClient(memory Memory) *Client {
	c := &Client{
		Servers: s, memory: memory, members: members{ranks: s.memberRanks, own: slices.Index(s.memberRanks, s.Rank)},
		done: make(chan struct{}), changed: make(chan struct{}, 1),
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.comm = s.Engine.NewComm(host.Params{Rank: s.Rank, Size: s.Size, Log: s.Log, Failure: &c.failure, Failed: func() {}, Stalled: func() {}})
	return c
}

func (c *Client) lane(number uint32) *lane {
	if c.lanes[number] == nil {
		c.lanes[number] = &lane{inputs: make([]*frame, c.depth), results: make([]*frame, c.depth), early: make([]*frame, c.depth)}
	}
	return c.lanes[number]
}

func (c *Client) placeOf(index uint64) uint64 { return index % uint64(c.depth) }

// Submit takes the next tile of its lane. The first begins the first epoch, so a communicator that never uses the servers costs them nothing.
func (c *Client) Submit(t host.Tile) {
	c.begin()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.leaving {
		go c.Fail(fault.New(fault.InvalidUsage, "an all-reduce came after this rank had left its reducing servers, as it does in AwaitDeliveries"))
	}
	l := c.lane(uint32(t.Lane))
	f := inputOf(t, l.submitted)
	l.inputs[c.placeOf(f.Index)] = f
	l.submitted++
	if c.dispatch != nil {
		c.dispatch(f)
	}
}

// Result returns the next result that has come, if any. Those of one lane come in order.
func (c *Client) Result() (r host.Result, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.ready) == 0 {
		return r, false
	}
	f := c.ready[0]
	c.ready = slices.Delete(c.ready, 0, 1)
	return host.Result{Lane: int(f.Lane), Call: f.Call, Data: f.payload, Differs: f.Kind == mismatchFrame, Rank: c.ranks[int(f.Member)%len(c.ranks)]}, true
}

// Waits returns the other members, and reports whether the tiles are with servers that seem to be alive.
func (c *Client) Waits() (ranks []int, atServer bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Concat(c.ranks[:c.own], c.ranks[c.own+1:]), c.atServer
}

// accept takes a result, and reports whether a tile was waiting for it.
func (c *Client) accept(f *frame) bool {
	defer c.Doorbell.Ring()
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.lane(f.Lane)
	if f.Index < l.received || f.Index >= l.submitted {
		return false
	}
	l.early[c.placeOf(f.Index)] = f
	for at := c.placeOf(l.received); l.early[at] != nil; at = c.placeOf(l.received) {
		c.ready = append(c.ready, l.early[at])
		l.results[at], l.early[at], l.inputs[at] = l.early[at], nil, nil
		l.received++
	}
	return true
}

// dispatchTo passes on every input that has no result, now and as it comes. Nil stops that.
func (c *Client) dispatchTo(dispatch func(*frame), atServer bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dispatch, c.atServer = dispatch, atServer
	for _, l := range c.lanes {
		if l == nil || dispatch == nil {
			continue
		}
		for index := l.received; index < l.submitted; index++ {
			dispatch(l.inputs[c.placeOf(index)])
		}
	}
}

func (c *Client) hear(epoch uint64) {
	c.mu.Lock()
	c.wanted = max(c.wanted, epoch)
	c.mu.Unlock()
	notify(c.changed)
	c.begin()
}

func (c *Client) begin() {
	c.start.Do(func() {
		fault.Go(c.Fail, func() {
			defer close(c.done)
			c.run()
		})
	})
}

// run goes from epoch to epoch. It ends without a word if a member has gone, since the monitor then says so for any call that waits.
func (c *Client) run() {
	var past history
	for epoch := uint64(1); c.ctx.Err() == nil; epoch++ {
		servers, goOn := c.beginEpoch(epoch, &past)
		if !goOn {
			return
		}
		if servers == nil {
			c.dispatchTo(c.sumAmongMembers, false)
			c.awaitEnd(epoch, nil) // Only a member that leaves ends this epoch.
		} else {
			c.serve(epoch, servers)
		}
	}
}

// leave returns once every member has all the results that this one has, or ctx has ended. Otherwise a server could die with the last of
// them, and the monitor could not tell that the others no longer need this member. No tile may follow.
func (c *Client) leave(ctx context.Context) {
	c.start.Do(func() { close(c.done) })
	c.mu.Lock()
	c.leaving = true
	c.mu.Unlock()
	notify(c.changed)
	select {
	case <-c.done:
	case <-ctx.Done():
	}
}

func (c *Client) close() {
	c.start.Do(func() { close(c.done) })
	c.cancel()
	c.abortMessages()
	<-c.done
	c.dispatchTo(nil, false)
	c.summing.Wait()
	c.comm.Close()
}

func (c *Client) abortMessages() {
	c.failure.Set(fault.ErrDestroyed)
	c.comm.Abort()
}
