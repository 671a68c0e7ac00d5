//go:build gpu

package gpu

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// event is read as docs/reference/formats.md describes it.
type event struct {
	Comm, ID, Parent          int
	Kind, Algorithm, Protocol string
	Start, End                time.Duration
	CUDA, Failed              bool
}

type events []event

func (r *rank) events() (all events) {
	files, _ := filepath.Glob(os.Getenv("GOCCL_TRACE") + "/*")
	text, err := os.ReadFile(files[0])
	r.must(err)
	ranks := map[int]int{}
	for row := range bytes.Lines(text) {
		var line struct {
			Communicator *struct{ Key, Rank int }
			Event        *event
		}
		_ = json.Unmarshal(row, &line)
		if line.Communicator != nil { // another thread may be writing the last
			ranks[line.Communicator.Key] = line.Communicator.Rank
		} else if line.Event != nil && ranks[line.Event.Comm] == r.rank {
			all = append(all, *line.Event)
		}
	}
	return all
}

func (all events) under(parent event) (children events) {
	for _, e := range all {
		if e.Comm == parent.Comm && e.Parent == parent.ID {
			children = append(children, e)
		}
	}
	return children
}

func TestEventsFollowTheGPU(t *testing.T) {
	const late, calls = 100 * time.Millisecond, 4
	for _, path := range []struct {
		name, algorithm, protocol string
		count                     int
		networks                  bool
		run                       func(*testing.T, func(*rank))
	}{
		{"shared", "shared GPU", "Simple", 1 << 24, false, job{processes: 2}.run},
		{"peers small", "", "LL", 16, false, job{processes: 1, threads: 2}.overPeers},
		{"peers large", "in place", "Simple", 1 << 24, false, job{processes: 1, threads: 2}.overPeers},
		{"two hosts", "", "Simple", 1 << 21, true, func(t *testing.T, body func(*rank)) { job{processes: 2}.onHosts(t, 1, body) }},
		{"two hosts of two", "", "Simple", 1 << 21, true, func(t *testing.T, body func(*rank)) { job{processes: 4}.onHosts(t, 2, body) }},
	} {
		t.Run(path.name, func(t *testing.T) {
			t.Setenv("GOCCL_TRACE", t.TempDir())
			path.run(t, func(r *rank) {
				v := r.vector(0, path.count, 0)
				for i := range calls {
					r.barrier()
					if i == calls-1 && r.rank == 0 {
						r.delay(late)
					}
					r.doTogether(v.sum())
					r.finish()
				}
				r.reconnect()

				all, made := r.events(), events{}
				for _, e := range all {
					if e.CUDA && !e.Failed {
						made = append(made, e)
					}
				}
				if len(made) != calls {
					t.Fatalf("rank %d has calls %+v", r.rank, made)
				}
				last := made[calls-1]
				run := all.under(last)[0]
				channels := all.under(run)
				if !strings.HasPrefix(run.Algorithm, path.algorithm) || run.Protocol != path.protocol || len(channels) == 0 ||
					r.rank == 0 && run.Start-last.Start < late/2 {
					t.Fatalf("rank %d: %+v has run %+v, of %d channels", r.rank, last, run, len(channels))
				}
				for _, ch := range channels {
					if ch.Start < run.Start || ch.End <= ch.Start || ch.End > last.End || len(all.under(ch)) > 0 != path.networks {
						t.Errorf("rank %d: %+v has channel %+v", r.rank, run, ch)
					}
				}
				r.note("%s in %s began after %v, with %d channels; the first took %v", run.Algorithm, run.Protocol, run.Start-last.Start,
					len(channels), channels[0].End-channels[0].Start)
			})
		})
	}
}
