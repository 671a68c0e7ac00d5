package stopped

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"goccl/core"
	"goccl/internal/handshake"
)

const (
	asRank     = "rank"
	size, late = 3, 1
	timeout    = 6 * time.Second
	stop       = max(timeout, handshake.Timeout) + time.Second
)

var ctx = context.Background()

// In each scenario the ranks call pause just before they would wait for each other. The late rank stays there until the job has been
// stopped and resumed. A scenario ends with a communicator that must work.
var scenarios = map[string]func(r *rank) *core.Comm{
	"during init": func(r *rank) *core.Comm {
		r.pause()
		return r.join()
	},
	"during a collective": func(r *rank) *core.Comm {
		world := r.join()
		r.pause()
		sum(world, 1)
		return world
	},
	"during a send and a receive": func(r *rank) *core.Comm {
		world, data := r.join(), core.Slice(make([]int32, 1<<16))
		r.pause()
		if r.number > 0 {
			check(world.Do(ctx, &core.Call{Kind: core.Recv, Recv: data, Root: r.number - 1}))
		}
		if r.number < size-1 {
			check(world.Do(ctx, &core.Call{Kind: core.Send, Send: data, Root: r.number + 1}))
		}
		return world
	},
	"while a group is made": func(r *rank) *core.Comm {
		world := r.join()
		r.pause()
		return must(world.Split(ctx, 0, r.number, core.Config{}))
	},
	"during the agreement on who has failed": func(r *rank) *core.Comm {
		world := r.join()
		r.pause()
		if failed := must(world.FailedRanks(ctx)); len(failed) > 0 {
			log.Fatalf("ranks %v are taken for failed", failed)
		}
		return must(world.Shrink(ctx, nil, core.Config{}))
	},
	"during a shrink": func(r *rank) *core.Comm {
		world := r.join()
		r.pause()
		return must(world.Shrink(ctx, nil, core.Config{}))
	},
	"during a resume": func(r *rank) *core.Comm {
		world := r.join()
		check(world.Suspend(ctx))
		r.pause()
		return must(world.Resume(ctx))
	},
	"with connections being made and data under way": func(r *rank) *core.Comm {
		world := r.join()
		var resumed atomic.Int32
		go func() {
			r.pause()
			if r.number == late {
				resumed.Store(1)
			}
		}()
		for sum(world, resumed.Load()) == 0 {
			check(world.Suspend(ctx))
			world = must(world.Resume(ctx))
		}
		return world
	},
}

func TestMain(m *testing.M) {
	if len(os.Args) != 4 || os.Args[1] != asRank {
		os.Exit(m.Run())
	}
	r := &rank{number: must(strconv.Atoi(os.Args[3]))}
	if r.number == 0 {
		r.id = must(core.NewUniqueID())
	}
	fmt.Printf("%x\n", r.id[:])
	var read []byte
	must(fmt.Scanf("%x\n", &read))
	r.id = core.UniqueID(read)
	comm := scenarios[os.Args[2]](r)
	if total := sum(comm, 1); total != size {
		log.Fatalf("the sum is %d", total)
	}
}

type rank struct {
	number int
	id     core.UniqueID
}

func (r *rank) join() *core.Comm { return must(core.Init(ctx, r.id, r.number, size, core.Config{})) }

func (r *rank) pause() {
	fmt.Println("waiting")
	if r.number == late {
		must(fmt.Scanln(new(string)))
	}
}

func sum(c *core.Comm, value int32) int32 {
	values := slices.Repeat([]int32{value}, 1<<16)
	check(c.Do(ctx, &core.Call{Kind: core.AllReduce, Send: core.Slice(values), Recv: core.Slice(values)}))
	return values[0]
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

type process struct {
	*exec.Cmd
	input  io.Writer
	output *bufio.Scanner
}

// start puts the last rank on a host of its own, so that the job has both kinds of link.
func start(t *testing.T, scenario string, number int) process {
	limited, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	t.Cleanup(cancel)
	command := exec.CommandContext(limited, os.Args[0], asRank, scenario, strconv.Itoa(number))
	command.Env = append(os.Environ(), "NCCL_SOCKET_IFNAME=lo", fmt.Sprint("NCCL_HOSTID=", number/(size-1)))
	for _, name := range []string{"GOCCL_TIMEOUT", "GOCCL_INIT_TIMEOUT", "GOCCL_HEARTBEAT_TIMEOUT"} {
		command.Env = append(command.Env, fmt.Sprint(name, "=", timeout.Seconds()))
	}
	command.Stderr = t.Output()
	input, _ := command.StdinPipe() // Start fails if these did
	output, _ := command.StdoutPipe()
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = command.Wait() }) // the test's context has ended by then
	return process{command, input, bufio.NewScanner(output)}
}

// readLines reads a line from every rank, and returns rank 0's.
func readLines(t *testing.T, ranks []process) string {
	for number, p := range ranks {
		alive := p.output.Scan()
		if !alive {
			t.Fatalf("rank %d ended", number)
		}
	}
	return ranks[0].output.Text()
}

func signal(t *testing.T, ranks []process, s syscall.Signal) {
	for _, p := range ranks {
		if err := p.Process.Signal(s); err != nil {
			t.Fatal(err)
		}
	}
}

func TestAJobThatWasStoppedGoesOn(t *testing.T) {
	var (
		jobs     sync.WaitGroup
		starting sync.Mutex // the jobs start in turn, so that load alone exhausts no timeout
	)
	for scenario := range scenarios {
		jobs.Go(func() {
			t.Run(scenario, func(t *testing.T) {
				starting.Lock()
				started := sync.OnceFunc(starting.Unlock)
				defer started()
				var ranks []process
				for number := range size {
					ranks = append(ranks, start(t, scenario, number))
				}
				id := readLines(t, ranks)
				for _, p := range ranks {
					fmt.Fprintln(p.input, id) // a dead rank shows at the next read
				}
				readLines(t, ranks)
				started()

				time.Sleep(500 * time.Millisecond) // for the waits to begin
				signal(t, ranks, syscall.SIGSTOP)
				time.Sleep(stop)
				signal(t, ranks, syscall.SIGCONT)
				time.Sleep(time.Second) // for any timeout that has counted the stop to strike
				fmt.Fprintln(ranks[late].input, "go")
				for number, p := range ranks {
					if err := p.Wait(); err != nil {
						t.Errorf("rank %d: %v", number, err)
					}
				}
			})
		})
	}
	jobs.Wait()
}
