package monitor

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"goccl/core/internal/call"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/core/internal/member/membertest"
	"goccl/core/internal/reduce"
	"goccl/core/internal/status"
	"goccl/transport"
)

// fakeRank is one rank's calls and links, as a test sets them.
type fakeRank struct {
	*Monitor

	mu      sync.Mutex
	made    []call.Record
	done    uint64 // how many of them have completed
	waiting []call.Waiting
	linkErr error
}

type fakeCalls struct {
	exec.Inspector // a method that the tests do not expect panics
	*fakeRank
}

func (c fakeCalls) Waiting(out []call.Waiting) []call.Waiting {
	c.mu.Lock()
	defer c.mu.Unlock()
	return append(out, c.waiting...)
}

func (c fakeCalls) Status(int, uint64) (s exec.Status) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.made) > 0 {
		s = exec.Status{Issued: uint64(len(c.made)), Completed: c.done, Recent: c.made, Last: c.made[len(c.made)-1]}
	}
	return s
}

func (c fakeCalls) History() call.History {
	s := c.Status(0, 0)
	return call.History{Calls: s.Issued, Recent: s.Recent}
}

func (c fakeCalls) Compare(theirs *exec.Status) error {
	for i, ours := range c.Status(0, 0).Recent {
		if i < len(theirs.Recent) && !call.Agree(ours, theirs.Recent[i]) {
			return call.Mismatch(ours, theirs.Recent[i])
		}
	}
	return nil
}

func (fakeCalls) Busy() bool            { return false }
func (fakeCalls) UsesLinks() bool       { return true }
func (fakeCalls) Correspondents() []int { return nil }
func (fakeCalls) TilesFrom(int) uint64  { return 0 }

type fakeLinks struct{ *fakeRank }

func (fakeLinks) Unconfirmed(int) (uint64, bool) { return 0, false }
func (fakeLinks) Received(int) uint64            { return 0 }
func (fakeLinks) Confirm(int, uint64)            {}
func (fakeLinks) Stats() []call.Link             { return nil }

func (l fakeLinks) Err(int) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.linkErr
}

func (fakeLinks) IsRemote(int) bool { return true }
func (fakeLinks) Inbound(int) bool  { return false }
func (fakeLinks) CheckLiveness()    {}

func newRanks(t *testing.T, size int, limits Limits, o membertest.Options) (*membertest.Job, []*fakeRank) {
	ranks := make([]*fakeRank, size)
	o.Hooks = func(rank int) member.Hooks {
		r := new(fakeRank)
		ranks[rank] = r
		return member.Hooks{
			Answer:      func(from int, q *wire.Question) *wire.Answer { return r.Answer(from, q) },
			FinalStatus: func() *wire.FinalStatus { return &wire.FinalStatus{Calls: r.CallStatus(rank, math.MaxUint64)} },
			Watch:       func(ctx context.Context, w *member.Wait) func() { return r.WatchRendezvous(ctx, w) },
		}
	}
	job := membertest.New(t, size, o)
	for rank, r := range ranks {
		r.Monitor = New(Params{
			View: job.Views[rank], Limits: limits, Links: fakeLinks{r},
			Calls:          exec.Inspectors{Host: fakeCalls{fakeRank: r}, CUDA: fakeCalls{fakeRank: new(fakeRank)}},
			CancelReceives: func(func(int) bool) {}, ReplaysQueued: func() bool { return false },
		})
		r.Register()
		t.Cleanup(r.Unregister)
	}
	return job, ranks
}

var patient = Limits{Heartbeat: time.Hour}

func (r *fakeRank) make(kind call.Kind, count int64) call.Record {
	r.mu.Lock()
	defer r.mu.Unlock()
	record := call.Record{Signature: call.Signature{Kind: kind, Count: count, Type: reduce.Float32}, Rank: r.View.Rank, Seq: uint64(len(r.made)) + 1}
	r.made = append(r.made, record)
	return record
}

// blockIn makes an all-reduce that waits for a peer for ever.
func (r *fakeRank) blockIn(count int64, peer int, timeout time.Duration) {
	record := r.make(call.AllReduce, count)
	r.mu.Lock()
	r.waiting = append(r.waiting, call.Waiting{Record: record, ID: record.Seq, Peers: []int{peer}, Blocks: true, Timeout: timeout})
	r.mu.Unlock()
	r.Arm()
}

func (r *fakeRank) wantFailure(t *testing.T, code fault.Code, words ...string) {
	t.Helper()
	select {
	case <-r.View.Life().Done():
	case <-time.After(time.Minute):
		t.Fatal("the communicator did not fail")
	}
	err := r.View.Failure()
	for _, word := range words {
		if !errors.Is(err, code) || !strings.Contains(err.Error(), word) {
			t.Fatalf("want %v with %q, got: %v", code, word, err)
		}
	}
}

func TestACallFailsWhenItsPeerHasGone(t *testing.T) {
	job, ranks := newRanks(t, 3, patient, membertest.Options{})
	ranks[0].blockIn(4, 2, 0)
	job.Exit(2)
	ranks[0].wantFailure(t, fault.RankLost, "rank 2 (host test", "exited; rank 0 needs it for call 1, AllReduce(count=4")
	if exited := fault.From(ranks[0].View.Failure()).Exited; len(exited) != 1 || exited[0] != job.Views[0].Member(2).PID {
		t.Errorf("the error reports the exit of %v", exited)
	}

	job, ranks = newRanks(t, 2, patient, membertest.Options{})
	ranks[0].blockIn(4, 1, 0)
	job.Views[1].Leave()
	ranks[0].wantFailure(t, fault.RankLost, "destroyed the communicator (it had made no call on this communicator)")
}

func TestACallWaitsAWhileForTheFramesOfARankThatHasFinishedIt(t *testing.T) {
	job, ranks := newRanks(t, 2, patient, membertest.Options{})
	ranks[1].make(call.AllReduce, 4)
	ranks[1].done = 1
	start := time.Now()
	job.Views[1].Leave()
	ranks[0].blockIn(4, 1, 0)
	ranks[0].wantFailure(t, fault.RankLost, "destroyed the communicator")
	if waited := time.Since(start); waited < transport.ArrivesWithin {
		t.Errorf("it gave up after %v", waited)
	}
}

func TestDamageOnALinkNamesItsSender(t *testing.T) {
	_, ranks := newRanks(t, 2, patient, membertest.Options{})
	ranks[0].linkErr = transport.ErrDamaged
	ranks[0].blockIn(4, 1, 0)
	ranks[0].wantFailure(t, fault.RankLost, "goccl: rank 1 (host", "cannot reach rank 0")
}

func TestRanksThatWaitInDifferentCallsFail(t *testing.T) {
	_, ranks := newRanks(t, 2, patient, membertest.Options{})
	ranks[0].blockIn(4, 1, 0)
	ranks[1].blockIn(5, 0, 0)
	ranks[1].wantFailure(t, fault.Mismatch, "disagree on the count", "count=4", "count=5")
}

func TestALateAcknowledgementIsNoDisagreement(t *testing.T) {
	_, ranks := newRanks(t, 2, patient, membertest.Options{})
	ranks[1].make(call.AllReduce, 8)
	ranks[1].done = 1
	made := ranks[0].make(call.AllReduce, 8)
	for _, leaving := range [][]int{{1}, nil} {
		ranks[0].mu.Lock()
		ranks[0].waiting = []call.Waiting{{Record: made, Peers: []int{1}, Leaving: leaving}}
		ranks[0].mu.Unlock()
		if err := ranks[0].compareWith(t.Context(), 1, made); (err == nil) != (leaving != nil) {
			t.Errorf("with frames leaving for %v: %v", leaving, err)
		}
	}
}

func TestATimeoutSaysWhatTheLateRanksAreDoing(t *testing.T) {
	job, ranks := newRanks(t, 3, patient, membertest.Options{})
	job.CutOff(2)
	ranks[0].blockIn(4, 1, time.Millisecond)
	ranks[0].wantFailure(t, fault.Timeout, "timed out after 1ms", "busy outside goccl; it had made no call", "stopped: it does not answer")
}

func TestOneRankReportsAStallForAll(t *testing.T) {
	job, ranks := newRanks(t, 3, patient, membertest.Options{})
	ranks[0].blockIn(4, 2, 0)
	ranks[1].blockIn(4, 2, 0)
	for _, r := range ranks[:2] {
		r.warn(t.Context(), r.describeCall(r.Monitor.waiting()[0], time.Minute))
	}
	if reports := job.Log.All(); len(reports) != 1 || !strings.Contains(reports[0].Message, "waiting for rank 2") {
		t.Errorf("the reports are %v", reports)
	}
}

func TestACycleAcrossCommunicatorsFailsThemAll(t *testing.T) {
	processes, brief := membertest.Participants(2), Limits{Heartbeat: 20 * time.Millisecond}
	_, a := newRanks(t, 2, brief, membertest.Options{Name: "a", Participants: processes})
	_, b := newRanks(t, 2, brief, membertest.Options{Name: "b", Participants: processes})
	a[0].blockIn(4, 1, 0)
	b[1].blockIn(4, 0, 0)
	for _, r := range []*fakeRank{a[0], b[1]} {
		r.wantFailure(t, fault.Mismatch, "in a cycle", `of communicator "a"`, `of communicator "b"`, "in the same order")
	}
}

func TestDrainFindsARootWhoseCallNobodyMade(t *testing.T) {
	_, ranks := newRanks(t, 2, patient, membertest.Options{})
	ranks[0].make(call.Broadcast, 4)
	for _, r := range ranks {
		r.View.BeginClose()
	}
	ranks[0].Drain()
	ranks[0].wantFailure(t, fault.Mismatch, "destroyed the communicator without making that call")
}

func TestStatusShowsEveryRanksState(t *testing.T) {
	job, ranks := newRanks(t, 4, patient, membertest.Options{})
	ranks[1].blockIn(4, 0, 0)
	job.Exit(2)
	job.CutOff(3)
	got := ranks[0].Status([]int{0, 1, 2, 3, 99}).Ranks
	for rank, want := range []string{status.Busy, status.Waiting, status.Gone, status.Stopped} {
		if len(got) != 4 || got[rank].State != want || got[rank].PID != job.Views[0].Member(rank).PID {
			t.Fatalf("rank %d is not %s in %+v", rank, want, got)
		}
	}
	if current := got[1].Current; len(current) != 1 || current[0].WaitsFor[0] != 0 || current[0].Call != got[1].Last {
		t.Errorf("rank 1 is described as %+v", got[1])
	}
}

func TestACallThatWaitsForNobodyHasAnEmptyListInTheJSON(t *testing.T) {
	text, _ := json.Marshal(decodeRank(encodeRank(status.Rank{Current: []status.Call{{}}})))
	if !strings.Contains(string(text), `"waits_for":[]`) {
		t.Error(string(text))
	}
}

func TestADumpHasTheLastCallsAndTheFailure(t *testing.T) {
	_, ranks := newRanks(t, 1, patient, membertest.Options{})
	r := ranks[0]
	r.DumpDir = t.TempDir()
	r.make(call.AllReduce, 4)
	r.View.Fail(fault.New(fault.Timeout, "too late"))
	r.Dump()
	text, err := os.ReadFile(filepath.Join(r.DumpDir, "goccl-"+r.View.ID+"-rank0.json"))
	for _, want := range []string{`"version": 1`, `"failure": "too late"`, `"call 1, AllReduce(count=4`} {
		if !strings.Contains(string(text), want) {
			t.Errorf("%s is missing from %s (%v)", want, text, err)
		}
	}
}
