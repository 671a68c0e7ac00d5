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

// An instance is an implementation whose ranks are running.
type instance struct {
	implementation
	job     *job // torch's backends share one job, as torch is slow to start
	version string
}

// A testbed has every implementation running, each with the same number of ranks.
type testbed struct {
	instances []*instance
	jobs      []*job
	scratch   string // a directory
	bound     bool   // each rank has a core of its own
	gpu       string
	gpus      int
	hosts     hosts
	reducers  []string // the settings that name the reducing servers
}

// open starts the ranks. Even if it fails, the caller must close the testbed.
func (bed *testbed) open(ctx context.Context, s *sweep, ranks int, stderr io.Writer) (err error) {
	if bed.scratch, err = os.MkdirTemp("", "goccl-bench-"); err != nil {
		return errors.WithStack(err)
	}
	if bed.hosts, err = s.newHosts(ranks); err != nil {
		return err
	}
	if bed.reducers, err = bed.hosts.startReducers(s.Directory, stderr); err != nil {
		return err
	}
	// MPI is at its best with a core for each rank. torchrun binds nothing, and GPU libraries have helper threads.
	bed.bound = s.API == "c" && !s.cuda && ranks <= len(cores())
	var torch *job
	for _, impl := range s.implementations {
		inst := &instance{implementation: impl, job: torch}
		if impl.abi != torchABI || torch == nil {
			if inst.job, err = bed.start(ctx, s, impl, ranks, stderr); err != nil {
				return errors.Wrapf(err, "starting %s", impl.name)
			}
		}
		if impl.abi == torchABI {
			torch = inst.job
		}
		if err := bed.join(ctx, inst); err != nil {
			return errors.Wrapf(err, "starting %s", impl.name)
		}
		bed.instances = append(bed.instances, inst)
	}
	return nil
}

func (bed *testbed) start(ctx context.Context, s *sweep, impl implementation, ranks int, stderr io.Writer) (*job, error) {
	l, err := bed.launchFor(s, impl, ranks)
	if err != nil {
		return nil, err
	}
	l.env, l.overrides = slices.Concat(l.env, commonEnv), slices.Concat(bed.hosts.env(), bed.reducers)
	if s.data == nil { // Whole numbers would flatter it.
		l.env = append(l.env, "GOCCL_COMPRESSION=off")
	}
	l.overrides = append(l.overrides, preloadWithoutDropIn())
	if impl.shared && impl.abi == ncclABI { // With a GPU in sight, ncclMemAlloc would return memory there.
		l.overrides = append(l.overrides, "CUDA_VISIBLE_DEVICES=")
	}
	started, err := startJob(ctx, l, bed.hosts, stderr)
	if started != nil {
		bed.jobs = append(bed.jobs, started)
	}
	if err != nil && impl.abi == torchABI {
		return nil, errors.Wrap(err, "the interpreter (see --python) must have torch and goccl")
	}
	if err != nil {
		return nil, err
	}
	own, devices := cores(), make([]string, ranks)
	if err := started.each(ctx, func(rank int, w *worker) (err error) {
		switch {
		case bed.bound: // No library is loaded yet, so the threads that one starts inherit this.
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
	bed.gpus, _ = strconv.Atoi(count)
	bed.gpu = name
	return started, nil
}

// preloadWithoutDropIn undoes `goccl run`, under which any NCCL that is named as a peer would be goccl too.
func preloadWithoutDropIn() string {
	libraries := strings.FieldsFunc(os.Getenv("LD_PRELOAD"), func(r rune) bool { return r == ':' || r == ' ' })
	return "LD_PRELOAD=" + strings.Join(slices.DeleteFunc(libraries, func(path string) bool {
		return slices.Contains([]string{"libnccl.so.2", "libgoccl-run.so"}, filepath.Base(path))
	}), ":")
}

func (bed *testbed) launchFor(s *sweep, impl implementation, ranks int) (launchSpec, error) {
	if impl.abi == torchABI {
		python, err := s.interpreter()
		return launchSpec{argv: []string{python, "-m", "goccl._bench_worker"}}, err
	}
	program, err := s.installed("goccl-bench-worker")
	if impl.isMPI() {
		return mpiLaunch(impl, program, ranks, bed.scratch, s.Hosts > 1), err
	}
	return launchSpec{argv: []string{program}}, err
}

// join loads the instance's library and makes its communicator.
func (bed *testbed) join(ctx context.Context, inst *instance) error {
	version, err := inst.job.askAll(ctx, "load", inst.abi, inst.library)
	if err != nil {
		return err
	}
	inst.version = strings.Join(strings.Fields(strings.Replace(version, "Version:", "", 1)), " ")
	if inst.abi == ncclABI && exists(filepath.Join(filepath.Dir(inst.library), "libgoccl-core.so")) {
		inst.version = "goccl as " + inst.version
	}
	token := filepath.Join(bed.scratch, "store")
	if inst.abi == ncclABI {
		if err := inst.job.each(ctx, func(rank int, w *worker) (err error) {
			if rank == root {
				token, err = w.ask("token")
			}
			return err
		}); err != nil {
			return err
		}
	}
	ranks := len(inst.job.workers)
	// NCCL refuses ranks that share a GPU, unless it is told to allow them or, before 2.30, each claims another host.
	var major, minor int
	_, parseErr := fmt.Sscanf(inst.version, "NCCL %d.%d", &major, &minor)
	shares := bed.gpus > 0 && ranks > bed.gpus && parseErr == nil
	fakeHosts := shares && 100*major+minor < 230
	if shares && !fakeHosts {
		inst.settings = append(slices.Clone(inst.settings), [2]string{"NCCL_MULTI_RANK_GPU_ENABLE", "1"})
		inst.version += ", NCCL_MULTI_RANK_GPU_ENABLE=1"
	}
	ordered := make([]*worker, ranks)
	if err := inst.job.each(ctx, func(rank int, w *worker) error {
		settings := slices.Clone(inst.settings)
		if fakeHosts {
			settings = append(settings, [2]string{"NCCL_HOSTID", fmt.Sprint("goccl-bench-", rank)})
		} else if bed.hosts.count > 1 {
			settings = append(settings, [2]string{"NCCL_HOSTID", fmt.Sprint("goccl-bench-", bed.hosts.of(rank))})
		}
		for _, setting := range settings {
			if _, err := w.ask("env", setting[0], setting[1]); err != nil {
				return err
			}
		}
		reply, err := w.ask("join", inst.name, rank, ranks, token)
		if err != nil {
			return err
		}
		rank, err = strconv.Atoi(reply)
		if err != nil || rank < 0 || rank >= ranks {
			return errors.Errorf("it joined as rank %q", reply)
		}
		ordered[rank] = w
		for _, setting := range settings { // other implementations may be in the same process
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
	if fakeHosts {
		inst.version += ", an NCCL_HOSTID for each rank"
	}
	inst.job.workers = ordered
	return nil
}

// shutDown lets every job exit in good order, once all problems have been timed.
func (bed *testbed) shutDown(ctx context.Context) error {
	for _, inst := range distinct(bed.instances, func(inst *instance) *job { return inst.job }) {
		if err := inst.job.shutDown(ctx); err != nil {
			return errors.Wrapf(err, "stopping %s", inst.name)
		}
	}
	return nil
}

// close kills the processes, and removes the namespaces and the files.
func (bed *testbed) close() {
	var killing sync.WaitGroup
	for _, started := range bed.jobs {
		killing.Go(started.kill)
	}
	killing.Wait()
	bed.hosts.close()
	_ = os.RemoveAll(bed.scratch)
}
