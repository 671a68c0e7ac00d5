package network_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"goccl/core"
	"goccl/internal/netns"
)

// runWorker is a worker whose state is the sum of the numbers of all shards so far. It says how many workers each step had.
func runWorker(url string) error {
	const shards = 8
	w, err := core.NewWorker(core.WorkerConfig{URL: url, Shards: shards})
	ctx, state, received, sum, workers := context.Background(), make([]int64, 2), make([]int64, 2), make([]int64, 1), 0
	for last := (core.Outcome{}); err == nil; last.Step = state[0] {
		var task core.Task
		task, err = w.Next(ctx, last)
		last = core.Outcome{}
		do := func(c core.Call) { last.Failed = task.Comm.Do(ctx, &c) != nil || last.Failed }
		switch task.Action {
		case core.Copy:
			for worker, source := range task.Sources {
				if own := task.Comm.Rank(); source != worker && source == own {
					do(core.Call{Kind: core.Send, Send: core.Slice(state), Root: worker})
				} else if source != worker && worker == own {
					do(core.Call{Kind: core.Recv, Recv: core.Slice(received), Root: source})
				}
			}
		case core.Load:
			copy(state, received)
		case core.Compute:
			sum[0], workers = 0, task.Comm.Size()
			for shard, owner := range task.Owners {
				if owner == task.Comm.Rank() {
					sum[0] += task.Step*shards + int64(shard)
				}
			}
			do(core.Call{Kind: core.AllReduce, Send: core.Slice(sum), Recv: core.Slice(sum)})
		case core.Apply:
			state[0], state[1] = state[0]+1, state[1]+sum[0]
			if n := state[0] * shards; state[1] != n*(n-1)/2 {
				return fmt.Errorf("after %d steps, the state is %d", state[0], state[1])
			}
			fmt.Println("workers", workers)
			time.Sleep(20 * time.Millisecond)
		case core.Restore, core.Leave:
		}
	}
	return err
}

type elasticWorker struct {
	*process
	steps, workers atomic.Int64
}

// startWorkers puts one on each host but the last, which has the server.
func startWorkers(t *testing.T, h []*netns.Host) (all []*elasticWorker) {
	head := h[len(h)-1]
	serve(t, head, "0.0.0.0:7000", token)
	env := []string{token, "GOCCL_HEARTBEAT_TIMEOUT=2", fmt.Sprintf("GOCCL_TEST_WORKER=goccl://%v:7000/x", head.IPv4)}
	for _, host := range h[:len(h)-1] {
		w := &elasticWorker{process: launch(t, host, env, os.Args[0])}
		go func() {
			for line := range w.lines {
				var workers int64
				if _, err := fmt.Sscan(strings.TrimPrefix(line, "workers"), &workers); err != nil {
					fmt.Fprintln(&w.log, line)
				}
				w.workers.Store(workers)
				w.steps.Add(1)
			}
		}()
		all = append(all, w)
		w.await(t, len(all))
	}
	return all
}

// await waits for some further steps, the last of them with so many workers.
func (w *elasticWorker) await(t *testing.T, workers int) {
	t.Helper()
	before, deadline := w.steps.Load(), time.Now().Add(hangTimeout)
	for ; w.steps.Load() < before+10 || w.workers.Load() != int64(workers); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("its last step had %d workers, and not %d\n%s", w.workers.Load(), workers, &w.log)
		}
	}
}

func TestOnlyTheSideWithTheLeaseGoesOn(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 3})
	// Three workers share the first host, so they stay a majority when its cable is cut.
	w := startWorkers(t, []*netns.Host{h[0], h[0], h[0], h[1], h[2]})
	must(t, h[0].Cut())
	w[3].await(t, 1)
	before := w[0].steps.Load()
	for deadline := time.Now().Add(hangTimeout); !strings.Contains(w[0].log.String(), "waiting for the job's lease"); w[3].await(t, 1) {
		if w[0].steps.Load() > before || time.Now().After(deadline) {
			t.Fatalf("the majority does not wait\n%s", &w[0].log)
		}
	}
	must(t, h[0].Restore())
	w[0].await(t, 4)
}

func TestAJobThatIsWholeOutlivesItsServersHost(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 4})
	w := startWorkers(t, h)
	must(t, h[3].Cut())
	w[0].await(t, 3)
	must(t, w[0].Process.Kill())
	w[1].await(t, 2)
}

func TestWorkersBehindNATJoinThroughTheServer(t *testing.T) {
	t.Parallel()
	w := startWorkers(t, simulate(t, netns.Config{Hosts: 4, NAT: behindNAT(0, 1, 2)}))
	must(t, w[0].Process.Kill())
	w[1].await(t, 2)
}
