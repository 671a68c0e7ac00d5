package recovery

import (
	"errors"
	"strings"
	"sync"
	"testing"

	"goccl/core/internal/call"
	"goccl/core/internal/exec"
	"goccl/core/internal/fault"
	"goccl/core/internal/member"
	"goccl/core/internal/member/membertest"
)

// idleRank has no unfinished call.
type idleRank struct {
	exec.Inspector // a method that the tests do not expect panics
	pause          *Pause

	issued    uint64
	unmatched *call.Record
	gpu       GPUState
	releases  int
}

func (r *idleRank) Status(int, uint64) exec.Status          { return exec.Status{Issued: r.issued} }
func (*idleRank) Waiting(out []call.Waiting) []call.Waiting { return out }
func (*idleRank) History() call.History                     { return call.History{} }
func (*idleRank) Compare(*exec.Status) error                { return nil }
func (*idleRank) Correspondents() []int                     { return nil }

func (r *idleRank) Err() error              { return r.pause.view.Err() }
func (*idleRank) Watch()                    {}
func (r *idleRank) Unmatched() *call.Record { return r.unmatched }
func (r *idleRank) GPUState() GPUState      { return r.gpu }
func (r *idleRank) Release()                { r.releases++ }
func (*idleRank) Freed() bool               { return true }

func newIdleRanks(t *testing.T, participants []member.Participant) (*membertest.Job, []*idleRank) {
	job := membertest.New(t, len(participants), membertest.Options{Participants: participants})
	var ranks []*idleRank
	for _, view := range job.Views {
		r := new(idleRank)
		r.pause = NewPause(view, exec.Inspectors{Host: r, CUDA: r}, r)
		ranks = append(ranks, r)
	}
	return job, ranks
}

func TestEveryRankSuspendsOrNoneDoes(t *testing.T) {
	for objection, spoil := range map[string]func(*idleRank){
		"":                         func(*idleRank) {},
		"rank 2 has made 3":        func(r *idleRank) { r.issued = 3 },
		"nothing matches rank 2's": func(r *idleRank) { r.unmatched = &call.Record{Rank: 2} },
		"has a CUDA graph":         func(r *idleRank) { r.gpu.Graphs = true },
		"has a window":             func(r *idleRank) { r.gpu.Windows = 1 },
		"a signal or a wait":       func(r *idleRank) { r.gpu.Signals = -1 },
	} {
		job, ranks := newIdleRanks(t, membertest.Participants(3))
		spoil(ranks[2])
		for rank, err := range job.Each([]int{0, 1, 2}, func(rank int) error { return ranks[rank].pause.Suspend(t.Context()) }) {
			r, suspended := ranks[rank], objection == ""
			if !suspended && (!errors.Is(err, fault.InvalidUsage) || !strings.Contains(err.Error(), objection)) || suspended && err != nil {
				t.Errorf("%q: rank %d got %v", objection, rank, err)
			}
			resumes := r.pause.Resume(func() error { return nil }) == nil
			if (r.releases == 1) != suspended || (r.pause.Admit() != nil) != suspended || resumes != suspended {
				t.Errorf("%q: rank %d was released %d times, admits calls with %v, and resumes: %t", objection, rank, r.releases, r.pause.Admit(), resumes)
			}
		}
	}
}

// The processes form a line, with a communicator for each pair of neighbours.
func TestAnObjectionToACheckpointReachesTheFarthestProcess(t *testing.T) {
	processes := membertest.Participants(6)
	pauses := make([][]*Pause, len(processes))
	var last *idleRank
	for i := range len(processes) - 1 {
		_, pair := newIdleRanks(t, processes[i:i+2])
		pauses[i], pauses[i+1], last = append(pauses[i], pair[0].pause), append(pauses[i+1], pair[1].pause), pair[1]
	}
	for _, objects := range []bool{true, false} {
		last.gpu.Graphs = objects
		var all sync.WaitGroup
		for i, own := range pauses {
			all.Go(func() {
				err := Prepare(t.Context(), own)
				if objects != (err != nil && strings.Contains(err.Error(), "CUDA graph")) || own[0].Released() == objects {
					t.Errorf("with an objection (%t), process %d got %v", objects, i, err)
				}
			})
		}
		all.Wait()
	}
}
