package membertest

import (
	"context"
	"crypto/rand"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"goccl/core/internal/control"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
)

// Job is the ranks of one communicator.
type Job struct {
	Views []*member.View
	Log   *observer.ObservedLogs // of all ranks

	mu       sync.Mutex
	exited   map[int]bool
	cutOff   []int
	related  []control.RelatedFailure
	gathers  map[string]*allGather
	gathered []int // how many each rank has begun
}

type allGather struct {
	notes   [][]byte
	missing int
	done    chan struct{}
}

// Options is what New needs beyond the defaults.
type Options struct {
	Name string

	// Participants has one for each rank. Jobs that are given the same ones stand for the communicators of the same processes.
	Participants []member.Participant

	// Hooks is called once for each rank, before its View exists.
	Hooks func(rank int) member.Hooks
}

// PID is the process id that a participant's ranks have.
func PID(p member.Participant) int { return int(p) }

var lastParticipant struct {
	sync.Mutex
	member.Participant
}

// Participants returns some that no other test has.
func Participants(n int) []member.Participant {
	lastParticipant.Lock()
	defer lastParticipant.Unlock()
	list := make([]member.Participant, n)
	for i := range list {
		lastParticipant.Participant++
		list[i] = lastParticipant.Participant
	}
	return list
}

// New returns a Job whose Views are connected and registered, until the test ends.
func New(t testing.TB, size int, o Options) *Job {
	if o.Participants == nil {
		o.Participants = Participants(size)
	}
	logCore, log := observer.New(zap.WarnLevel)
	j := &Job{Log: log, exited: map[int]bool{}, gathers: map[string]*allGather{}, gathered: make([]int, size)}
	id, peers := rand.Text(), make([]member.Peer, size)
	for rank := range peers {
		peers[rank] = member.Peer{Participant: o.Participants[rank], JobRank: int32(rank)}
	}
	for rank := range size {
		var hooks member.Hooks
		if o.Hooks != nil {
			hooks = o.Hooks(rank)
		}
		v := member.New(member.Params{
			Rank: rank, Size: size, ID: id, Name: o.Name, Log: zap.New(logCore), InitTimeout: time.Minute,
			Lineage: member.Lineage{}.Complete(id, rank, o.Participants[rank]),
		}, hooks)
		v.Attach(&plane{j, rank, o.Participants}, peers, id)
		v.Register()
		j.Views = append(j.Views, v)
		t.Cleanup(func() {
			v.Unregister()
			v.Close()
		})
	}
	return j
}

// Exit ends a rank's process, in a way that the others see.
func (j *Job) Exit(rank int) {
	j.mu.Lock()
	j.exited[rank] = true
	j.mu.Unlock()
	j.tell(rank, func(h control.Handler) { h.Gone(rank, nil) })
}

// CutOff splits the network between these ranks and the rest. Each side finds the other unresponsive.
func (j *Job) CutOff(ranks ...int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.cutOff = ranks
}

func (j *Job) split(a, b int) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Contains(j.cutOff, a) != slices.Contains(j.cutOff, b)
}

func (j *Job) hasExited(rank int) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.exited[rank]
}

func (j *Job) reaches(from, to int) bool {
	return !j.split(from, to) && !j.hasExited(to) && !j.Views[to].HasLeft()
}

func (j *Job) tell(from int, event func(control.Handler)) {
	for rank, v := range j.Views {
		if rank != from && j.reaches(from, rank) {
			event(v.Handler())
		}
	}
}

// plane is one rank's member.Control.
type plane struct {
	job          *Job
	rank         int
	participants []member.Participant
}

func (p *plane) Member(rank int) control.Member {
	return control.Member{Host: "test", HostID: "test", PID: PID(p.participants[rank])}
}

func (p *plane) Ask(_ context.Context, rank int, question []byte) ([]byte, error) {
	if !p.job.reaches(p.rank, rank) {
		return nil, fault.New(fault.RankLost, "rank %d is out of reach", rank)
	}
	return p.job.Views[rank].Handler().Answer(p.rank, question), nil
}

func (p *plane) AllGather(ctx context.Context, purpose string, note []byte, _ time.Duration) ([][]byte, error) {
	j := p.job
	j.mu.Lock()
	j.gathered[p.rank]++
	key := purpose + strconv.Itoa(j.gathered[p.rank])
	if j.gathers[key] == nil {
		j.gathers[key] = &allGather{notes: make([][]byte, len(j.Views)), missing: len(j.Views), done: make(chan struct{})}
	}
	g := j.gathers[key]
	g.notes[p.rank] = note
	g.missing--
	if g.missing == 0 {
		close(g.done)
	}
	j.mu.Unlock()
	select {
	case <-g.done:
		return g.notes, nil
	case <-ctx.Done():
		return nil, fault.Wrap(fault.Aborted, ctx.Err(), "stopped waiting")
	}
}

func (p *plane) Fail(err *fault.Error) {
	p.job.tell(p.rank, func(h control.Handler) { h.Failed(p.rank, err) })
}

func (p *plane) Leave(finalStatus []byte) {
	p.job.tell(p.rank, func(h control.Handler) { h.Gone(p.rank, finalStatus) })
}

func (p *plane) ShareRelatedFailure(f control.RelatedFailure) {
	p.job.mu.Lock()
	defer p.job.mu.Unlock()
	f.Learned = time.Now()
	p.job.related = append(p.job.related, f)
}

func (p *plane) RelatedFailures() []control.RelatedFailure {
	p.job.mu.Lock()
	defer p.job.mu.Unlock()
	return p.job.related
}

func (p *plane) Exited(rank int)            { p.job.Exit(rank) }
func (p *plane) Flush()                     {} // every event has been delivered already
func (p *plane) Unresponsive(rank int) bool { return p.job.split(p.rank, rank) }
func (p *plane) SeenToExit(rank int) bool   { return p.job.hasExited(rank) && !p.job.split(p.rank, rank) }

// Each calls f for some ranks at once, and returns their errors by rank.
func (j *Job) Each(ranks []int, f func(rank int) error) []error {
	errs := make([]error, len(j.Views))
	var all sync.WaitGroup
	for _, rank := range ranks {
		all.Go(func() { errs[rank] = f(rank) })
	}
	all.Wait()
	return errs
}
