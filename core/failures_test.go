package core

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestRanksThatDisagree(t *testing.T) {
	ints := func(n int) Buffer { return Slice(make([]int32, n)) }
	with := func(c *Call, change func(*Call)) *Call {
		change(c)
		return c
	}
	reduceTo := func(root int) *Call { return &Call{Kind: Reduce, Send: floats(4), Recv: floats(4), Root: root} }
	allToAll := func(send0, send1, recv0, recv1 int) *Call {
		return &Call{Kind: AllToAll, Send: Blocks(ints(send0), ints(send1)), Recv: Blocks(ints(recv0), ints(recv1))}
	}
	for name, c := range map[string]struct {
		calls [][]*Call // by rank
		words []string
	}{
		"counts": {[][]*Call{{sum(floats(4))}, {sum(floats(8))}}, []string{"the count at call 1",
			"rank 0: AllReduce(count=4, type=float32, op=sum)", "rank 1: AllReduce(count=8, type=float32, op=sum)"}},
		"no elements": {[][]*Call{{sum(floats(0))}, {sum(floats(4))}}, []string{"count=0", "count=4"}},
		"counts that choose different schedules": {[][]*Call{{sum(floats(4))}, {sum(floats(4))}, {sum(floats(1 << 20))}},
			[]string{"count=4", "rank 2: AllReduce(count=1048576"}},
		"types": {[][]*Call{{sum(floats(4))}, {sum(ints(4))}}, []string{"float32", "int32"}},
		"operators": {[][]*Call{{sum(floats(4))}, {with(sum(floats(4)), func(c *Call) { c.Op = Max })}},
			[]string{"op=sum", "op=max"}},
		"each is the root": {[][]*Call{{broadcast(floats(4), 0)}, {broadcast(floats(4), 1)}}, []string{"root=0", "root=1"}},
		"each is the root of much": {[][]*Call{{broadcast(floats(4<<20), 0)}, {broadcast(floats(4<<20), 1)}},
			[]string{"root=0", "root=1"}},
		"each is the root, many times": {[][]*Call{
			slices.Repeat([]*Call{broadcast(floats(4), 0)}, 50_000), slices.Repeat([]*Call{broadcast(floats(4), 1)}, 50_000),
		}, []string{"ranks disagree", "root="}},
		"each is the root, then they agree": {[][]*Call{
			{broadcast(floats(4), 0), sum(floats(4))}, {broadcast(floats(4), 1), sum(floats(4))},
		}, []string{"at call 1", "root=0", "root=1"}},
		"the other is the root": {[][]*Call{{broadcast(floats(4), 1)}, {broadcast(floats(4), 0)}},
			[]string{"root=0", "root=1"}},
		"each reduces to the other": {[][]*Call{{reduceTo(1)}, {reduceTo(0)}}, []string{"root=0", "root=1"}},
		"each reduces to itself":    {[][]*Call{{reduceTo(0)}, {reduceTo(1)}}, []string{"root=0", "root=1"}},
		"operations": {[][]*Call{{sum(floats(4))}, {broadcast(floats(4), 0)}, {sum(floats(4))}},
			[]string{"AllReduce(", "rank 1: Broadcast("}},
		"a skipped call": {[][]*Call{{sum(floats(4)), sum(floats(4)), {Kind: Barrier}}, {sum(floats(4)), {Kind: Barrier}}},
			[]string{"at call 2", "rank 0: AllReduce(", "rank 1: Barrier()"}},
		"a long message": {[][]*Call{{send(floats(8), 1, 0)}, {receive(floats(4), 0, 0)}},
			[]string{"rank 0: Send(count=8", "rank 1: Recv(count=4"}},
		"a short message": {[][]*Call{{send(floats(4), 1, 0)}, {receive(floats(8), 0, 0)}}, []string{"count=4", "count=8"}},
		"a large message": {[][]*Call{{send(floats(1<<20), 1, 0)}, {receive(floats(8), 0, 0)}},
			[]string{"count=1048576", "count=8"}},
		"even blocks and uneven": {[][]*Call{
			{{Kind: AllGather, Send: ints(4), Recv: ints(12)}, {Kind: Barrier}},
			{{Kind: AllGather, Send: ints(4), Recv: ints(12)}, {Kind: Barrier}},
			{{Kind: AllGather, Send: ints(4), Recv: Blocks(ints(4), ints(8), ints(4))}},
		}, []string{"the count", "rank 2: AllGather("}},
		"splits": {[][]*Call{{allToAll(1, 2, 1, 3), {Kind: Barrier}}, {allToAll(3, 4, 5, 4), {Kind: Barrier}}},
			[]string{"rank 0: AllToAll(count=2", "rank 1: AllToAll(count=5"}},
	} {
		t.Run(name, func(t *testing.T) {
			comms := connect(t, len(c.calls))
			for _, err := range parallel(len(comms), func(rank int) error {
				return errors.Join(doAll(comms[rank], c.calls[rank]...), comms[rank].Destroy())
			}) {
				wantError(t, err, ErrMismatch, c.words...)
			}
		})
	}
}

func TestDestroyFindsASkippedBroadcast(t *testing.T) {
	comms := connect(t, 2)
	errs := parallel(2, func(rank int) error {
		if rank == 1 {
			return comms[1].Destroy()
		}
		return errors.Join(comms[0].Do(ctx, broadcast(floats(4), 0)), comms[0].Destroy())
	})
	if errs[0] == nil || !strings.Contains(errs[0].Error(), "rank 1") || !strings.Contains(errs[0].Error(), "Broadcast(") {
		t.Fatal(errs[0])
	}
}

func TestBadArgumentsLeaveTheCommunicatorUsable(t *testing.T) {
	comms, shared := connect(t, 2), make([]float32, 8)
	for want, call := range map[string]Call{
		"kind 0":           {},
		"root 2":           *broadcast(floats(1), 2),
		"peer -1":          *send(floats(1), -1, 0),
		"tag -1":           *send(floats(1), 1, -1),
		"type 99":          *sum(HostMemory(nil, 0, 99)),
		"count, -1":        *sum(HostMemory(nil, -1, Float32)),
		"is out of range":  *sum(HostMemory(nil, 1<<62, Float64)),
		"NULL":             *sum(HostMemory(nil, 4, Float32)),
		"op=xor":           {Kind: AllReduce, Send: floats(1), Recv: floats(1), Op: BitXor},
		"operator 77":      {Kind: AllReduce, Send: floats(1), Recv: floats(1), Op: 77},
		"scale":            {Kind: AllReduce, Send: floats(1), Recv: floats(1), Op: PreMulSum},
		"timeout":          {Kind: Barrier, Timeout: -1},
		"type int8":        {Kind: AllReduce, Send: floats(1), Recv: Slice([]int8{0})},
		"CUDA memory":      {Kind: AllReduce, Send: floats(0), Recv: CUDAMemory(nil, 0, Float32)},
		"3 in the receive": {Kind: AllReduce, Send: floats(4), Recv: floats(3)},
		"split evenly":     {Kind: AllGather, Send: floats(1), Recv: floats(3)},
		"list of 1 blocks": {Kind: AllGather, Send: floats(1), Recv: Blocks(floats(1))},
		"cannot be a list": *sum(Blocks(floats(1), floats(1))),
		"overlaps block 1": {Kind: AllToAll, Send: Blocks(Slice(shared[:2]), Slice(shared[2:])),
			Recv: Blocks(Slice(shared[:2]), Slice(shared[3:]))},
		"buffers overlap":    {Kind: AllReduce, Send: Slice(shared[:4]), Recv: Slice(shared[1:5])},
		"not at the same pl": {Kind: AllGather, Send: Slice(shared[4:]), Recv: Slice(shared)},
	} {
		wantError(t, comms[0].Do(ctx, &call), ErrInvalidArgument, want)
		_, err := comms[0].Start(&call)
		wantError(t, err, ErrInvalidArgument, want)
	}
	each(t, comms, func(c *Comm) error { return c.Do(ctx, sum(floats(4))) })
}

func TestInitRefusesBadArguments(t *testing.T) {
	for want, args := range map[string][2]int{"size 0": {0, 0}, "rank 2": {2, 2}, "size 1000000": {0, 1e6}, "id": {0, 1}} {
		_, err := Init(ctx, UniqueID{}, args[0], args[1], Config{})
		wantError(t, err, ErrInvalidArgument, want)
	}
}

func TestAbortWakesEveryWaiter(t *testing.T) {
	comms := connect(t, 3)
	time.AfterFunc(50*time.Millisecond, comms[0].Abort)
	errs := parallel(2, func(rank int) error { return comms[rank].Do(ctx, sum(floats(4))) })
	wantError(t, errs[0], ErrAborted, "rank 0 aborted")
	if errs[1] == nil || !strings.Contains(errs[1].Error(), "rank 0") {
		t.Fatal(errs[1])
	}
	wantError(t, comms[0].Do(ctx, sum(floats(4))), ErrAborted)
}

func TestCancellingACallAborts(t *testing.T) {
	c := connect(t, 2)[0]
	cancelled, cancel := context.WithCancel(ctx)
	time.AfterFunc(20*time.Millisecond, cancel)
	err := c.Do(cancelled, sum(floats(4)))
	wantError(t, err, ErrAborted)
	wantError(t, err, context.Canceled)
}

func TestGivingUpOnWorkLetsItGoOn(t *testing.T) {
	comms, data := connect(t, 2), []float32{1}
	work, _ := comms[0].Start(sum(Slice(data)))
	brief, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancel()
	wantError(t, work.Wait(brief), context.DeadlineExceeded)
	if err := errors.Join(comms[1].Do(ctx, sum(Slice([]float32{2}))), work.Wait(ctx)); err != nil || data[0] != 3 {
		t.Fatal(data, err)
	}
}

func TestTimeoutNamesTheLateRank(t *testing.T) {
	comms := connect(t, 4)
	each(t, comms, func(c *Comm) error { return c.Do(ctx, &Call{Kind: Barrier}) })
	for _, err := range parallel(3, func(rank int) error {
		call := sum(floats(1 << 20))
		call.Timeout = 300 * time.Millisecond
		return comms[rank].Do(ctx, call)
	}) {
		wantError(t, err, ErrTimeout, "call 2, AllReduce(", "waiting for rank 3", "its last call was call 1, Barrier()")
		if strings.Count(err.Error(), "waiting for") != 1 {
			t.Errorf("a rank that arrived is blamed: %v", err)
		}
	}
}

func TestABusyRankIsWarnedOfAndAwaited(t *testing.T) {
	log := filepath.Join(t.TempDir(), "log")
	t.Setenv("NCCL_DEBUG_FILE", log)
	t.Setenv("GOCCL_STALL_WARNING", "0.1")
	each(t, connect(t, 2), func(c *Comm) error {
		for text := []byte(nil); c.Rank() == 1 && c.Err() == nil && !strings.Contains(string(text), "waiting for rank 1"); {
			time.Sleep(20 * time.Millisecond)
			text, _ = os.ReadFile(log)
		}
		return c.Do(ctx, sum(floats(4)))
	})
}

func TestARankThatLeftIsNamedToThoseWhoNeedIt(t *testing.T) {
	for _, call := range []*Call{sum(floats(4)), receive(floats(4), 1, 0), receive(floats(4), AnyRank, 0),
		broadcast(floats(4), 1), send(floats(1<<20), 1, 0)} {
		comms := connect(t, 2)
		if err := comms[1].Destroy(); err != nil {
			t.Fatal(err)
		}
		wantError(t, comms[0].Do(ctx, call), ErrRankLost, "rank 1", "destroyed the communicator")
		wantError(t, comms[1].Do(ctx, call), ErrInvalidUsage, "destroyed")
	}
}

func TestDataOutlivesItsSender(t *testing.T) {
	comms, got := connect(t, 2), make([]float32, 2)
	if err := doAll(comms[0], broadcast(Slice([]float32{5}), 0), send(Slice([]float32{6}), 1, 0)); err != nil {
		t.Fatal(err)
	}
	comms[0].Abort()
	_ = comms[0].Destroy()
	if err := doAll(comms[1], broadcast(Slice(got[:1]), 0), receive(Slice(got[1:]), 0, 0)); err != nil ||
		!slices.Equal(got, []float32{5, 6}) {
		t.Fatal(got, err)
	}
}

func TestSendsThatCannotCompleteAreReportedAsACycle(t *testing.T) {
	comms := connect(t, 3)
	for _, err := range parallel(3, func(rank int) error {
		call := send(floats(1<<20), (rank+1)%3, 0)
		call.Timeout = 300 * time.Millisecond
		return comms[rank].Do(ctx, call)
	}) {
		wantError(t, err, ErrTimeout, "in a cycle", "rank 0: Send(", "rank 1: Send(", "rank 2: Send(")
	}
}

func TestDestroyCancelsAnUnmetReceive(t *testing.T) {
	c := connect(t, 2)[0]
	work, _ := c.Start(receive(floats(4), 1, 0))
	if err := c.Destroy(); err != nil {
		t.Fatal(err)
	}
	wantError(t, work.Wait(ctx), ErrInvalidUsage, "destroyed")
}

func TestDestroyCancelsReceivesFromARankThatLeft(t *testing.T) {
	comms := connect(t, 2)
	_, _ = comms[0].Start(receive(floats(4), 1, 0))
	_, _ = comms[0].Start(receive(floats(4), AnyRank, 0))
	each(t, comms, func(c *Comm) error {
		for c.Rank() == 1 && !comms[0].members.Closing() { // any sooner, its leaving would rightly fail the receives
			time.Sleep(time.Millisecond)
		}
		return c.Destroy()
	})
}

func TestDestroyFindsSendsThatNobodyWillReceive(t *testing.T) {
	comms := connect(t, 2)
	for _, err := range parallel(2, func(rank int) error {
		_, _ = comms[rank].Start(send(floats(1<<20), 1-rank, 0))
		return comms[rank].Destroy()
	}) {
		wantError(t, err, ErrMismatch, "without having received", "Send(count=1048576")
	}
}

func TestADisagreementAtTheHeadOfALongQueue(t *testing.T) {
	comms := connect(t, 2)
	for _, err := range parallel(2, func(rank int) error {
		return doGroup(comms[rank], slices.Repeat([]*Call{broadcast(floats(4), 1-rank)}, 500)...)
	}) {
		wantError(t, err, ErrMismatch, "at call 1\n", "root=0", "root=1")
	}
}

// The traffic goes on until the loss is reported.
func TestALossIsFoundWhileOtherTrafficFlows(t *testing.T) {
	stuck, busy := connect(t, 2), connect(t, 2)
	lost := make(chan error, 1)
	_ = stuck[1].Destroy()
	go func() { lost <- stuck[0].Do(ctx, receive(floats(4), 1, 0)) }()
	each(t, busy, func(c *Comm) (err error) {
		for data := make([]int32, 1<<20); err == nil && data[0] == 0; err = c.Do(ctx, sum(Slice(data))) {
			data[0] = int32(len(lost))
		}
		return err
	})
	wantError(t, <-lost, ErrRankLost, "rank 1")
}

func TestARankMayLeaveAsSoonAsInitReturns(t *testing.T) {
	for range 30 {
		id, err := NewUniqueID()
		if err = errors.Join(append(parallel(6, func(rank int) error {
			c, err := Init(ctx, id, rank, 6, Config{})
			if err != nil {
				return err
			}
			return c.Destroy()
		}), err)...); err != nil {
			t.Fatal(err)
		}
	}
}
