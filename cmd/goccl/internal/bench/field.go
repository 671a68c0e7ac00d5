package bench

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

// commonEnv gives a rank one compute thread, as torchrun does, and keeps its sockets on loopback.
var commonEnv = []string{"OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"}

// An entrant is a contender whose ranks are running.
type entrant struct {
	contender
	team    *team // torch's backends share one, as it is slow to start
	version string
}

// A field is every contender, at one number of ranks.
type field struct {
	entrants []*entrant
	teams    []*team
	scratch  string // a directory
	bound    bool   // each rank has a core of its own
	gpu      string
	gpus     int
	hosts    hosts
}

// open starts the ranks. Even if it fails, the caller must close the field.
func (f *field) open(ctx context.Context, s *sweep, ranks int, stderr io.Writer) (err error) {
	if f.scratch, err = os.MkdirTemp("", "goccl-bench-"); err != nil {
		return errors.WithStack(err)
	}
	if f.hosts, err = s.newHosts(ranks); err != nil {
		return err
	}
	// MPI is at its best with a core for each rank. torchrun binds nothing, and GPU libraries have helper threads.
	f.bound = s.API == "c" && !s.cuda && ranks <= len(cores())
	var torch *team
	for _, c := range s.contenders {
		e := &entrant{contender: c, team: torch}
		if c.abi != torchABI || torch == nil {
			if e.team, err = f.start(ctx, s, c, ranks, stderr); err != nil {
				return errors.Wrapf(err, "starting %s", c.name)
			}
		}
		if c.abi == torchABI {
			torch = e.team
		}
		if err := f.join(ctx, e); err != nil {
			return errors.Wrapf(err, "starting %s", c.name)
		}
		f.entrants = append(f.entrants, e)
	}
	return nil
}

func (f *field) start(ctx context.Context, s *sweep, c contender, ranks int, stderr io.Writer) (*team, error) {
	l, err := f.launchFor(s, c, ranks)
	if err != nil {
		return nil, err
	}
	l.env = slices.Concat(l.env, commonEnv, f.hosts.env())
	t, err := startTeam(ctx, l, f.hosts, stderr)
	if t != nil {
		f.teams = append(f.teams, t)
	}
	if err != nil && c.abi == torchABI {
		return nil, errors.Wrap(err, "the interpreter (see --python) must have torch and goccl")
	} else if err != nil {
		return nil, err
	}
	own, devices := cores(), make([]string, ranks)
	if err := t.each(ctx, func(rank int, w *worker) (err error) {
		switch {
		case f.bound: // No library is loaded yet, so the threads that one starts inherit this.
			err = errors.Wrap(unix.SchedSetaffinity(w.process.Pid, &own[rank]), "bind to a core")
		case s.cuda:
			devices[rank], err = w.ask("cuda", rank)
		}
		if err == nil && s.Work {
			_, err = w.ask("work")
		}
		return err
	}); err != nil {
		return nil, err
	}
	count, name, _ := strings.Cut(devices[0], "\t")
	f.gpus, _ = strconv.Atoi(count)
	f.gpu = name
	return t, nil
}

func (f *field) launchFor(s *sweep, c contender, ranks int) (launch, error) {
	if c.abi == torchABI {
		python, err := s.interpreter()
		return launch{argv: []string{python, "-m", "goccl._bench_worker"}}, err
	}
	program, err := s.installed("goccl-bench-worker")
	if c.isMPI() {
		return mpiLaunch(c, program, ranks, f.scratch, s.Hosts > 1), err
	}
	return launch{argv: []string{program}}, err
}

// join loads the entrant's library and makes its communicator.
func (f *field) join(ctx context.Context, e *entrant) error {
	version, err := e.team.tell(ctx, "load", e.abi, e.library)
	if err != nil {
		return err
	}
	e.version = strings.Join(strings.Fields(strings.Replace(version, "Version:", "", 1)), " ")
	if e.abi == ncclABI && exists(filepath.Join(filepath.Dir(e.library), "libgoccl-core.so")) {
		e.version = "goccl as " + e.version
	}
	token := filepath.Join(f.scratch, "store")
	if e.abi == ncclABI {
		if err := e.team.each(ctx, func(rank int, w *worker) (err error) {
			if rank == root {
				token, err = w.ask("token")
			}
			return err
		}); err != nil {
			return err
		}
	}
	ranks := len(e.team.workers)
	// NCCL refuses ranks that share a GPU, unless it is told to allow them or, before 2.30, each claims another host.
	var major, minor int
	_, notNCCL := fmt.Sscanf(e.version, "NCCL %d.%d", &major, &minor)
	shares := f.gpus > 0 && ranks > f.gpus && notNCCL == nil
	disguise := shares && 100*major+minor < 230
	if shares && !disguise {
		e.settings = append(slices.Clone(e.settings), [2]string{"NCCL_MULTI_RANK_GPU_ENABLE", "1"})
		e.version += ", NCCL_MULTI_RANK_GPU_ENABLE=1"
	}
	ordered := make([]*worker, ranks)
	if err := e.team.each(ctx, func(rank int, w *worker) error {
		settings := slices.Clone(e.settings)
		if disguise {
			settings = append(settings, [2]string{"NCCL_HOSTID", fmt.Sprint("goccl-bench-", rank)})
		} else if f.hosts.count > 1 {
			settings = append(settings, [2]string{"NCCL_HOSTID", fmt.Sprint("goccl-bench-", f.hosts.of(rank))})
		}
		for _, setting := range settings {
			if _, err := w.ask("env", setting[0], setting[1]); err != nil {
				return err
			}
		}
		reply, err := w.ask("join", e.name, rank, ranks, token)
		if err != nil {
			return err
		}
		rank, err = strconv.Atoi(reply)
		if err != nil || rank < 0 || rank >= ranks {
			return errors.Errorf("it joined as rank %q", reply)
		}
		ordered[rank] = w
		for _, setting := range settings { // other contenders may be in the same process
			restore := []any{"env", setting[0]}
			if value, ok := os.LookupEnv(setting[0]); ok {
				restore = append(restore, value)
			}
			if _, err := w.ask(restore...); err != nil {
				return err
			}
		}
		return nil
	}); err != nil {
		return err
	}
	if slices.Contains(ordered, nil) {
		return errors.New("two processes joined as one rank")
	}
	if disguise {
		e.version += ", an NCCL_HOSTID for each rank"
	}
	e.team.workers = ordered
	return nil
}

// dismiss ends a field that has done its work.
func (f *field) dismiss(ctx context.Context) error {
	for _, e := range distinct(f.entrants, func(e *entrant) *team { return e.team }) {
		if err := e.team.dismiss(ctx); err != nil {
			return errors.Wrapf(err, "stopping %s", e.name)
		}
	}
	return nil
}

// close leaves no process and no file.
func (f *field) close() {
	var killing sync.WaitGroup
	for _, t := range f.teams {
		killing.Go(t.kill)
	}
	killing.Wait()
	f.hosts.close()
	_ = os.RemoveAll(f.scratch)
}
