package member_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/quick"
	"time"

	"google.golang.org/protobuf/proto"

	"goccl/core/internal/call"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/core/internal/member/membertest"
)

func TestTheFirstFailureReachesEveryRankOnce(t *testing.T) {
	var aborts [3]atomic.Int32
	job := membertest.New(t, 3, membertest.Options{Hooks: func(rank int) member.Hooks {
		return member.Hooks{Abort: func() { aborts[rank].Add(1) }}
	}})
	job.Views[1].Fail(fault.New(fault.Mismatch, "first"))
	job.Views[2].Fail(fault.New(fault.Timeout, "second"))
	for rank, v := range job.Views {
		err := v.Result(errors.New("a symptom"))
		if !errors.Is(err, fault.Mismatch) || aborts[rank].Load() != 1 || !errors.Is(context.Cause(v.Life()), fault.Mismatch) {
			t.Errorf("rank %d got %v, and aborted %d times", rank, err, aborts[rank].Load())
		}
	}
}

func TestAnAbortFailsOtherRanksOnlyIfACallWasPending(t *testing.T) {
	for _, idle := range []bool{true, false} {
		job := membertest.New(t, 2, membertest.Options{Hooks: func(int) member.Hooks {
			return member.Hooks{Idle: func() bool { return idle }}
		}})
		job.Views[0].Abort(fault.New(fault.Aborted, "enough"))
		other := job.Views[1]
		if (other.Failure() == nil) != idle || !other.HasGone(0) || other.Exited(0) {
			t.Errorf("idle %t: rank 1 has the failure %v and the departures %+v", idle, other.Failure(), other.Departures())
		}
	}
}

func TestAQuestionEndsWhateverBecameOfTheRank(t *testing.T) {
	job := membertest.New(t, 5, membertest.Options{})
	job.Views[2].Leave()
	job.Exit(3)
	job.CutOff(4)
	for rank, want := range []struct{ answer, final bool }{{true, false}, {true, false}, {false, true}, {}, {}} {
		if reply := job.Views[0].Ping(t.Context(), rank); (reply.Answer != nil) != want.answer || (reply.Final != nil) != want.final {
			t.Errorf("rank %d replied %+v", rank, reply)
		}
	}
}

// The messages here have none of the usual wording, so only their fields can carry the first cause.
func TestTheFirstCauseTravelsInFields(t *testing.T) {
	everyone := membertest.Participants(3)
	first := membertest.New(t, 2, membertest.Options{Name: "first", Participants: everyone[:2]})
	second := membertest.New(t, 3, membertest.Options{Name: "second", Participants: everyone})
	third := membertest.New(t, 2, membertest.Options{Name: "third", Participants: []member.Participant{everyone[2], membertest.Participants(1)[0]}})

	first.Exit(0)
	first.Views[1].Fail(fault.New(fault.RankLost, "alpha").WithExitOf(membertest.PID(everyone[0])))
	v := second.Views[2]
	if cause := v.FirstCauseOf(1); cause == nil || cause.Message != `"first": alpha` {
		t.Fatalf("the rank that met the failure has the cause %v", cause)
	}
	if exited, bystander := v.FirstCauseOf(0), v.FirstCauseOf(2); exited != nil || bystander != nil {
		t.Errorf("the rank that exited has the cause %v, and a bystander has %v", exited, bystander)
	}

	v.Fail(fault.Wrap(fault.System, fault.New(fault.RankLost, "beta").WithFirstCause(v.FirstCauseOf(1)), "gamma"))
	if cause := third.Views[1].FirstCauseOf(0); cause == nil || cause.Message != `"first": alpha` {
		t.Errorf("two communicators away the cause is %v", cause)
	}
}

func TestOnlyTheSurvivorsWaitOutlastsCancelWaits(t *testing.T) {
	v := membertest.New(t, 2, membertest.Options{}).Views[0]
	v.Fail(fault.New(fault.RankLost, "lost"))
	for _, recovery := range []bool{false, true} {
		err := v.Await(t.Context(), &member.Wait{Recovery: recovery}, func(ctx context.Context) error {
			v.CancelWaits()
			return ctx.Err()
		})
		if recovery && err != nil || !recovery && !errors.Is(err, fault.RankLost) || len(v.Waits()) > 0 {
			t.Errorf("recovery %t: %v", recovery, err)
		}
	}
}

func TestARendezvousThatARankGivesUpNamesTheParentsFailure(t *testing.T) {
	job := membertest.New(t, 2, membertest.Options{})
	job.Views[0].Fail(fault.New(fault.RankLost, "rank 7 exited"))
	err := job.Views[1].Await(t.Context(), new(member.Wait), func(context.Context) error { return fault.New(fault.RankLost, "rank 0 gave up") })
	if first := fault.From(err).FirstCause; first == nil || !strings.Contains(err.Error(), "rank 7 exited") {
		t.Errorf("got %v", err)
	}
}

func TestAnAllGatherThatIsGivenUpFailsTheCommunicator(t *testing.T) {
	job := membertest.New(t, 2, membertest.Options{Name: "pair"})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := job.Views[0].AllGather(ctx, "test", nil)
	if err == nil || !strings.Contains(err.Error(), `a test of communicator "pair" failed`) || job.Views[1].Failure() == nil {
		t.Errorf("rank 0 got %v, and rank 1 has %v", err, job.Views[1].Failure())
	}
}

func TestASplitOrdersByKeyAndThenByRank(t *testing.T) {
	job := membertest.New(t, 5, membertest.Options{})
	colors, keys := []int{0, 1, 0, 0, 1}, []int{7, 0, -1, 7, -5}
	want := [][]int{{2, 0, 3}, {4, 1}}
	if err := errors.Join(job.Each(job.Views[0].AllRanks(), func(rank int) error {
		ranks, err := job.Views[rank].Split(t.Context(), colors[rank], keys[rank], time.Minute)
		if err == nil && !slices.Equal(ranks, want[colors[rank]]) {
			err = fmt.Errorf("rank %d got %v", rank, ranks)
		}
		return err
	})...); err != nil {
		t.Error(err)
	}
}

// Every field is filled at random, so one that is added to exec.Status and not to its message makes this fail.
func TestACallStatusSurvivesTheWire(t *testing.T) {
	random := rand.New(rand.NewSource(1))
	progress := func() exec.Status {
		value, _ := quick.Value(reflect.TypeFor[exec.Status](), random)
		s := value.Interface().(exec.Status)
		s.Recent = append(s.Recent, s.Last)
		records := []*call.Record{&s.Last, s.Unmatched}
		for i := range s.Recent {
			records = append(records, &s.Recent[i])
		}
		s.Messages = append(s.Messages, s.Last)
		for i := range s.Messages {
			records = append(records, &s.Messages[i])
		}
		for _, r := range records {
			if r != nil {
				r.Rank = int(uint16(r.Rank))
			}
		}
		return s
	}
	for range 200 {
		failure := fault.New(fault.RankLost, "not \xff UTF-8").WithExitOf(7).WithFirstCause(fault.New(fault.Timeout, "earlier"))
		sent := &member.CallStatus{Host: progress(), CUDA: progress(), Failure: failure, LinkError: "\xfe", Closing: true}
		message := new(wire.CallStatus)
		if err := proto.Unmarshal(wire.Marshal(sent.Encode()), message); err != nil {
			t.Fatal(err)
		}
		if got := member.DecodeCallStatus(message); !reflect.DeepEqual(got, sent) {
			t.Fatalf("sent %+v\n got %+v", sent, got)
		}
	}
}
