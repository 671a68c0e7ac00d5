package chaos_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"goccl/core"
)

// outcome is what a rank prints before it exits.
type outcome struct {
	Joined    bool
	Wrong     string // a wrong result that was reported as a success
	Error     string // the first error
	Recovered []int  // the ranks of the group that it went on with
	Lost      string // why it could not go on
	Faulted   bool   // its CUDA context was faulted, which stopped it
}

// stream is a CUDA stream.
type stream interface {
	Handle() uintptr
	Idle() bool
	Faulted() bool
	Mirror(values []int32, t core.Type, exportable bool) (buffer core.Buffer, fetch func())
}

// newStream is nil if calls are on host memory.
var newStream func() stream

type rankRunner struct {
	*scenario
	rank   int
	stream stream
	outcome

	ctx    context.Context //nolint:containedctx // it ends with the process
	cancel context.CancelFunc
	fired  chan struct{}

	mu    sync.Mutex
	comms []*core.Comm // by group; nil where the rank is not a member
}

func kill() { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL) }

// exchangeID prints a line to say that the process has started, with the id on rank 0. It reads the id back once all
// ranks have started.
func exchangeID(rank int) (id core.UniqueID, err error) {
	if rank == 0 {
		id, err = core.NewUniqueID()
	}
	fmt.Printf("%x\n", id)
	var text []byte
	_, readErr := fmt.Scanf("%x\n", &text)
	if err := errors.Join(err, readErr); err != nil {
		return id, err
	}
	return core.UniqueID(text), nil
}

func runScenario(seed uint64, rank int) error {
	p := &rankRunner{scenario: newScenario(seed), rank: rank, fired: make(chan struct{})}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	if newStream != nil {
		runtime.LockOSThread()
		p.stream = newStream()
	}
	id, err := exchangeID(rank)
	if err != nil {
		return err
	}
	if p.checksNothing() {
		return p.runUnchecked(id)
	}
	if err := p.work(id); err != nil {
		p.Error = err.Error()
		if p.Joined && p.ctx.Err() == nil {
			if err := p.recover(); err != nil {
				p.Lost = err.Error()
			}
		}
	}
	p.enter(len(p.steps) + 2)
	for _, c := range slices.Backward(p.comms) {
		if c != nil {
			_ = c.Destroy()
		}
	}
	if rank == p.victim && p.Error == "" {
		<-p.fired
	}
	if p.stream != nil { // It blocks or panics if the GPU is no longer usable.
		probe := []int32{7}
		_, fetch := p.stream.Mirror(probe, core.Int32, true)
		probe[0] = 0
		fetch()
		if probe[0] != 7 {
			p.Wrong = "a copy to the GPU and back"
		}
	}
	return json.NewEncoder(os.Stdout).Encode(p.outcome)
}

// enter marks the start of a phase. If this is the victim and the fault's phase, it sets the timer for the fault.
func (p *rankRunner) enter(phase int) {
	if p.rank != p.victim || phase != p.phase {
		return
	}
	time.AfterFunc(time.Duration(p.delay)*time.Microsecond, func() {
		defer close(p.fired)
		switch p.fault {
		case "kill":
			kill()
		case "stop":
			_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
		case "abort":
			p.cancel()
			p.abort(0)
		default:
			fmt.Println(networkFaultIsDue)
		}
	})
}

func (p *rankRunner) abort(from int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.comms[min(from, len(p.comms)):] {
		if c != nil {
			c.Abort()
		}
	}
}

func (p *rankRunner) work(id core.UniqueID) error {
	for i, ranks := range p.groups {
		var (
			c   *core.Comm
			err error
		)
		if i <= 1 {
			p.enter(i)
		}
		if i == 0 {
			c, err = core.Init(p.ctx, id, p.rank, p.size, core.Config{Name: "world"})
		} else if slices.Contains(ranks, p.rank) {
			c, err = p.comms[0].Subgroup(p.ctx, ranks, core.Config{Name: fmt.Sprint("group ", i)})
		}
		if err != nil {
			return err
		}
		if c != nil && p.checksNothing() {
			c.SetHoldTimeout(uncheckedHoldTimeout)
		}
		p.mu.Lock()
		p.Joined = true
		p.comms = append(p.comms, c)
		p.mu.Unlock()
		if p.ctx.Err() != nil {
			p.abort(0)
		}
	}
	if len(p.groups) == 1 {
		p.enter(1)
	}
	for at, st := range p.steps {
		p.enter(at + 2)
		if p.comms[st.group] != nil {
			if err := p.perform(at, p.comms[st.group]); err != nil {
				return err
			}
		}
	}
	return nil
}

// place puts values where calls work on them. After a call, fetch brings them back.
func (p *rankRunner) place(values []int32, t core.Type, staged bool) (buffer core.Buffer, fetch func()) {
	if p.stream == nil {
		return core.HostMemory(unsafe.Pointer(unsafe.SliceData(values)), len(values), t), func() {}
	}
	return p.stream.Mirror(values, t, !staged)
}

// inSharedMemory returns a copy of an input, and room for an output.
func inSharedMemory(input []int32, count int) (send, recv []int32, free func()) {
	addr, err := core.AllocHost(4 * (len(input) + count + 1))
	if err != nil {
		panic(err)
	}
	all := unsafe.Slice((*int32)(addr), len(input)+count)
	copy(all, input)
	return all[:len(input)], all[len(input):], func() { _ = core.FreeHost(addr) }
}

func (p *rankRunner) onStream(call core.Call) *core.Call {
	if p.stream != nil {
		call.Stream = p.stream.Handle()
	}
	return &call
}

// awaitResult returns what became of a call, and fetches its result. On a GPU, success means only that it was enqueued, and a failed
// call holds its stream until recovery releases it.
func (p *rankRunner) awaitResult(c *core.Comm, err error, fetch func()) error {
	for done := p.stream == nil; !done && err == nil; time.Sleep(100 * time.Microsecond) {
		done = p.stream.Idle()
		err = c.Err()
	}
	if err == nil {
		fetch()
	}
	return err
}

func (p *rankRunner) perform(at int, c *core.Comm) (err error) {
	st, staged := p.steps[at], (at+p.rank)%5 == 0
	send, want := p.model(at, c.Rank())
	got := make([]int32, len(want))
	var work *core.Work
	if p.stream == nil && p.seed%2 == 1 {
		var free func()
		send, got, free = inSharedMemory(send, len(got))
		defer func() {
			if work == nil || work.Done() { // After a failure too, so that a peer that still read it would get zeros.
				free()
			}
		}()
	}
	t := core.Int32
	if st.bits != 0 {
		t = core.Float32
	}
	input, _ := p.place(send, t, staged)
	output, fetch := p.place(got, t, staged)
	call := p.onStream(core.Call{Kind: st.kind, Send: input, Recv: output, Root: st.root, Bits: st.bits})
	var g core.Group
	if st.kind == core.Send {
		call.Root = (c.Rank() + 1) % c.Size()
		err = g.Add(c, p.onStream(core.Call{Kind: core.Recv, Recv: output, Root: (c.Rank() + c.Size() - 1) % c.Size()}))
	}
	err = errors.Join(err, g.Add(c, call))
	if p.checksNothing() {
		p.startUnchecked(&g, st.async)
		fetch()
		if p.ctx.Err() == nil && !slices.Equal(got, want) { // A rank that aborts has asked to go on.
			p.Wrong = fmt.Sprintf("step %d, %+v, which it did not check", at, st)
		}
		return p.ctx.Err()
	}
	if err != nil {
		return err
	}
	if !st.async {
		err = g.Do(p.ctx)
	} else {
		work, err = g.Start()
		if err == nil {
			err = work.Wait(p.ctx)
		}
	}
	err = p.awaitResult(c, err, fetch)
	if err == nil && !slices.Equal(got, want) {
		p.Wrong = fmt.Sprintf("step %d, %+v", at, st)
	}
	return err
}

// shrink is what a survivor does. It returns the new communicator, and its ranks' old numbers.
func shrink(ctx context.Context, world *core.Comm) (*core.Comm, []int, error) {
	world.Revoke()
	var last error
	for range world.Size() + 1 {
		failed, err := world.FailedRanks(ctx)
		if err != nil || slices.Contains(failed, world.Rank()) {
			return nil, nil, errors.Join(err, fmt.Errorf("%v have failed", failed))
		}
		var c *core.Comm
		c, last = world.Shrink(ctx, failed, core.Config{Name: "shrunk"})
		if last == nil {
			var members []int
			for rank := range world.Size() {
				if !slices.Contains(failed, rank) {
					members = append(members, rank)
				}
			}
			return c, members, nil
		}
	}
	return nil, nil, last
}

func (p *rankRunner) recover() error {
	if p.rank == p.second {
		time.AfterFunc(time.Duration(p.secondDelay)*time.Microsecond, kill)
	}
	p.abort(1)
	c, members, err := shrink(p.ctx, p.comms[0])
	if err != nil {
		return err
	}
	defer c.Destroy() //nolint:errcheck // the call below reports any failure
	p.Recovered = members
	bits, want := []int32{1 << p.rank}, int32(0)
	for _, rank := range members {
		want |= 1 << rank
	}
	buffer, fetch := p.place(bits, core.Int32, false)
	err = c.Do(p.ctx, p.onStream(core.Call{Kind: core.AllReduce, Send: buffer, Recv: buffer}))
	err = p.awaitResult(c, err, fetch)
	if err == nil && bits[0] != want {
		p.Wrong = fmt.Sprintf("the survivors %v summed to %b", members, bits[0])
	} else if err != nil && p.second >= 0 { // it may have died just too late to be left out
		return nil
	}
	return err
}
