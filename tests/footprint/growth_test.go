package footprint

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"maps"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"goccl/core"
)

// asGrowingRank as its first argument makes this program one of BenchmarkGrowth's ranks.
const asGrowingRank = "growing"

var scale = flag.Int("scale", 1, "multiplies BenchmarkGrowth's sizes; 10 needs 3 GiB")

// A load is what two ranks do with a number of items, such as groups or messages. Rank 0 is the one whose calls wait.
type load struct {
	few    int
	groups bool // there is one for each item
	run    func(r *growingRank)
}

var loads = map[string]load{
	"a started call on each group":   {200, true, (*growingRank).startOnEachGroup},
	"a blocked thread on each group": {200, true, (*growingRank).blockOnEachGroup},
	"calls beside listening groups":  {200, true, (*growingRank).callBesideListeners},
	"groups that stall for 5 s":      {200, true, (*growingRank).stall},
	"groups that time out":           {200, true, (*growingRank).timeOut},
	"groups that lose their peer":    {200, true, (*growingRank).losePeer},
	"started calls on one group":     {10_000, false, (*growingRank).startOnOneGroup},
	"small messages, reversed":       {10_000, false, func(r *growingRank) { r.reverse(core.Send, core.Recv, 1) }},
	"offered messages, reversed":     {10_000, false, func(r *growingRank) { r.reverse(core.Send, core.Recv, 2100) }},
	"posted receives, reversed":      {10_000, false, func(r *growingRank) { r.reverse(core.Recv, core.Send, 1) }},
	"signals, reversed":              {10_000, false, func(r *growingRank) { r.reverse(core.Signal, core.WaitSignal, 0) }},
	"waits for signals, reversed":    {10_000, false, func(r *growingRank) { r.reverse(core.WaitSignal, core.Signal, 0) }},
}

// BenchmarkGrowth reports the CPU time that an item takes both ranks together, and the same among ten times as many items. Work
// that grows with the square of their number would show as a tenfold figure.
func BenchmarkGrowth(b *testing.B) {
	for _, name := range slices.Sorted(maps.Keys(loads)) {
		for _, count := range []int{*scale * loads[name].few, *scale * 10 * loads[name].few} {
			b.Run(fmt.Sprint(name, "/", count), func(b *testing.B) {
				var used time.Duration
				for range b.N {
					ranks := start(b, 2, 1, os.Args[0], asGrowingRank, name, strconv.Itoa(count))
					ranks.writeLine(ranks.readLines(b)[0])
					ranks.readLines(b)
					before := ranks.cpu(b)
					ranks.writeLine("run")
					ranks.readLines(b)
					used += ranks.cpu(b) - before
					ranks.writeLine("exit")
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(used.Seconds()*1e6/float64(b.N*count), "CPU-µs/item")
			})
		}
	}
}

type growingRank struct {
	rank, count int
	world       *core.Comm
	groups      []*core.Comm
}

// grow prints a line when it is ready and when it has run the load, and waits for a line after each.
func grow(name string, count, rank int) {
	// goccl logs each of the thousands of failures, so only this program's own errors keep standard error.
	log.SetOutput(os.NewFile(uintptr(must(unix.Dup(2))), "stderr"))
	check(unix.Dup3(must(unix.Open(os.DevNull, unix.O_WRONLY, 0)), 2, 0))
	check(os.Setenv("GOCCL_STALL_WARNING", "2"))
	r := &growingRank{rank: rank, count: count, world: joinWorld(rank, 2)}
	for loads[name].groups && len(r.groups) < count {
		r.groups = append(r.groups, must(r.world.Subgroup(context.Background(), []int{0, 1}, core.Config{})))
	}
	report := func() {
		r.barrier()
		fmt.Println("done")
		must(fmt.Scanln(new(string)))
	}
	report()
	loads[name].run(r)
	report()
}

func (r *growingRank) barrier() {
	check(r.world.Do(context.Background(), &core.Call{Kind: core.Barrier}))
}

func sum() *core.Call {
	values := core.Slice(make([]int32, 4))
	return &core.Call{Kind: core.AllReduce, Send: values, Recv: values}
}

// runRankZeroFirst has rank 0 start a call for each item. Then rank 1 does its part, and rank 0 waits for them all.
func (r *growingRank) runRankZeroFirst(start func(i int) (*core.Work, error), peer func(), want error) {
	var works []*core.Work
	for i := 0; i < r.count && r.rank == 0; i++ {
		works = append(works, must(start(i)))
	}
	r.barrier()
	if r.rank == 1 {
		peer()
	}
	for _, work := range works {
		if err := work.Wait(context.Background()); !errors.Is(err, want) {
			log.Fatalf("got %v, want %v", err, want)
		}
	}
}

func (r *growingRank) startSum(i int) (*core.Work, error) { return r.groups[i].Start(sum()) }

// sumInTurn lets each call need an answer, so that the ranks go through the groups in step.
func (r *growingRank) sumInTurn() {
	for _, group := range slices.Backward(r.groups) {
		check(group.Do(context.Background(), sum()))
		check(group.Do(context.Background(), sum()))
	}
}

func (r *growingRank) startSums(i int) (*core.Work, error) {
	must(r.startSum(i))
	return r.startSum(i)
}

func (r *growingRank) startOnEachGroup() { r.runRankZeroFirst(r.startSums, r.sumInTurn, nil) }

func (r *growingRank) blockOnEachGroup() {
	var threads sync.WaitGroup
	for i := 0; i < r.count && r.rank == 0; i++ {
		work := must(r.startSums(i))
		threads.Go(func() { check(work.Wait(context.Background())) })
	}
	r.barrier()
	if r.rank == 1 {
		r.sumInTurn()
	}
	threads.Wait()
}

func (r *growingRank) callBesideListeners() {
	for _, group := range r.groups {
		must(group.Start(&core.Call{Kind: core.Recv, Recv: core.Slice(make([]int32, 1)), Root: 1 - r.rank}))
	}
	for range 10 * r.count {
		r.barrier()
	}
}

func (r *growingRank) stall() {
	r.runRankZeroFirst(r.startSums, func() {
		time.Sleep(5 * time.Second)
		r.sumInTurn()
	}, nil)
}

func (r *growingRank) timeOut() {
	r.runRankZeroFirst(func(i int) (*core.Work, error) {
		call := sum()
		call.Timeout = time.Second
		return r.groups[i].Start(call)
	}, func() {}, core.ErrTimeout)
}

func (r *growingRank) losePeer() {
	r.runRankZeroFirst(r.startSum, func() {
		for _, group := range r.groups {
			group.Abort()
		}
	}, core.ErrRankLost)
}

func (r *growingRank) startOnOneGroup() {
	group := must(r.world.Subgroup(context.Background(), []int{0, 1}, core.Config{}))
	r.runRankZeroFirst(func(int) (*core.Work, error) { return group.Start(sum()) }, func() {
		for range r.count {
			check(group.Do(context.Background(), sum()))
		}
	}, nil)
}

// reverse has rank 0 start a call with each tag, and rank 1 match them from the last to the first.
func (r *growingRank) reverse(first, second core.Kind, elements int) {
	data := core.Slice(make([]int32, elements)) // shared, since nobody reads what arrives
	r.runRankZeroFirst(func(tag int) (*core.Work, error) {
		return r.world.Start(&core.Call{Kind: first, Send: data, Recv: data, Root: 1, Tag: tag})
	}, func() {
		for tag := r.count - 1; tag >= 0; tag-- {
			check(r.world.Do(context.Background(), &core.Call{Kind: second, Send: data, Recv: data, Tag: tag}))
		}
	}, nil)
}
