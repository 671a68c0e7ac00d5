package bench

import (
	"bufio"
	"context"
	"crypto/rand"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

const (
	stepTimeout    = 10 * time.Minute // for any one step, before its ranks count as hung
	exitTimeout    = 10 * time.Second // to exit when asked
	cleanupTimeout = 2 * time.Second  // for mpirun to remove its files once its ranks are dead
)

// A launchSpec says how to start a job.
type launchSpec struct {
	argv           []string // the socket's name is appended
	env            []string // defaults: the user's environment overrides them
	overrides      []string // of the user's environment
	startsAllRanks bool     // the command starts every rank itself, as mpirun does
}

// A job is the ranks of one implementation, and the processes that we started to get them. Once the workers have
// joined, they are in rank order.
type job struct {
	workers  []*worker
	children []*exec.Cmd
	running  sync.WaitGroup
	exits    chan error // has room for each child's exit status
	output   output
}

// output passes on what a job's processes print, until it is muted.
type output struct {
	to    io.Writer
	muted atomic.Bool
}

func (o *output) Write(text []byte) (int, error) {
	if !o.muted.Load() {
		_, _ = o.to.Write(text)
	}
	return len(text), nil
}

// startJob returns when every worker has connected. All that they print goes to stderr.
func startJob(ctx context.Context, l launchSpec, h hosts, stderr io.Writer) (_ *job, err error) {
	j := &job{exits: make(chan error, h.ranks), output: output{to: stderr}}
	defer func() {
		if err != nil {
			j.kill()
		}
	}()
	for _, namespace := range h.namespaces() {
		if err := j.startAt(ctx, l, namespace, len(j.workers)+namespace.ranks); err != nil {
			return nil, err
		}
	}
	return j, j.each(ctx, func(_ int, w *worker) error {
		hello, err := w.reply()
		if err == nil && hello != greeting {
			return errors.Errorf("it speaks %q and this command %q: build both again", hello, greeting)
		}
		return err
	})
}

// startAt starts workers in one namespace, and returns when the job has this many in all.
func (j *job) startAt(ctx context.Context, l launchSpec, at namespace, ranks int) error {
	name := "goccl-bench-" + rand.Text()
	var listener *net.UnixListener
	if err := at.do(func() (err error) {
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: "@" + name, Net: "unix"})
		return err
	}); err != nil {
		return errors.Wrap(err, "listen for the ranks")
	}
	defer listener.Close()
	for len(j.children) < ranks && (!l.startsAllRanks || len(j.children) == 0) {
		if err := j.start(l, name, at); err != nil {
			return err
		}
	}
	for deadline := time.Now().Add(stepTimeout); len(j.workers) < ranks; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case exit := <-j.exits:
			return errors.Errorf("%s ended before its ranks started: %v", l.argv[0], exit)
		default:
		}
		if time.Now().After(deadline) {
			return errors.Errorf("only %d of %d ranks started in %v", len(j.workers), ranks, stepTimeout)
		}
		if err := j.accept(listener); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return errors.Wrap(err, "accept a rank")
		}
	}
	return nil
}

func (j *job) start(l launchSpec, socket string, at namespace) error {
	child := exec.Command(l.argv[0], slices.Concat(l.argv[1:], []string{socket})...)
	child.Env = slices.Concat(l.env, os.Environ(), l.overrides)
	child.Stdout, child.Stderr, child.WaitDelay = &j.output, &j.output, cleanupTimeout
	// A process group of its own keeps Ctrl-C from reaching it, so that only kill ends it.
	child.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if err := at.do(child.Start); err != nil {
		return errors.Wrap(err, "start the ranks")
	}
	j.children = append(j.children, child)
	j.running.Go(func() {
		if err := child.Wait(); err != nil {
			j.exits <- err
		}
	})
	if l.startsAllRanks { // even a clean exit is a failure while ranks are missing
		go func() {
			j.running.Wait()
			select {
			case j.exits <- nil:
			default:
			}
		}()
	}
	return nil
}

// accept waits briefly for one worker. Anyone may dial an abstract socket, so it admits only this user's processes.
func (j *job) accept(listener *net.UnixListener) error {
	if err := listener.SetDeadline(time.Now().Add(50 * time.Millisecond)); err != nil {
		return err
	}
	conn, err := listener.AcceptUnix()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { peer, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	}
	if peer == nil || int(peer.Uid) != os.Geteuid() || peer.Pid == 0 {
		return conn.Close()
	}
	process, err := os.FindProcess(int(peer.Pid))
	if err == nil {
		j.workers = append(j.workers, &worker{conn, bufio.NewReader(conn), process})
	}
	return err
}

// each runs a step for all workers at once. It returns at the first failure without waiting for the other steps, which
// may be stuck for ever. After a failure, the job can only be killed.
func (j *job) each(ctx context.Context, step func(rank int, w *worker) error) error {
	results := make(chan error, len(j.workers))
	for rank, w := range j.workers {
		go func() { results <- errors.Wrapf(step(rank, w), "rank %d", rank) }()
	}
	timeout := time.NewTimer(stepTimeout)
	defer timeout.Stop()
	for range j.workers {
		select {
		case err := <-results:
			if err != nil {
				return j.addExitStatus(err)
			}
		case <-timeout.C:
			return errors.Errorf("the ranks did not answer for %v", stepTimeout)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// addExitStatus adds the exit status to an error that says that a worker has gone.
func (j *job) addExitStatus(err error) error {
	if errors.Is(err, errGone) {
		select {
		case exit := <-j.exits:
			if exit != nil {
				return errors.Errorf("%v (%v)", err, exit)
			}
		case <-time.After(cleanupTimeout):
		}
	}
	return err
}

// askAll gives every worker one command, and returns rank 0's results.
func (j *job) askAll(ctx context.Context, command ...any) (string, error) {
	results := make([]string, len(j.workers))
	if err := j.each(ctx, func(rank int, w *worker) (err error) {
		results[rank], err = w.ask(command...)
		return err
	}); err != nil {
		return "", err
	}
	return results[0], nil
}

// shutDown lets the workers leave their communicators, which is where a library reports a late failure.
func (j *job) shutDown(ctx context.Context) error {
	for _, w := range j.workers {
		_ = w.conn.CloseWrite()
	}
	ctx, cancel := context.WithTimeout(ctx, exitTimeout)
	defer cancel()
	err := j.each(ctx, func(_ int, w *worker) error {
		if _, err := w.reply(); !errors.Is(err, errGone) {
			return err
		}
		return nil
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return errors.Errorf("the ranks did not exit within %v", exitTimeout)
	}
	return err
}

// kill returns when no process of the job is left.
func (j *job) kill() {
	j.output.muted.Store(true) // mpirun would report these deaths as a failure of the job
	for _, w := range j.workers {
		_ = w.process.Kill()
		_ = w.process.Release()
		_ = w.conn.Close()
	}
	for _, child := range j.children {
		_ = child.Process.Signal(syscall.SIGTERM)
	}
	timer := time.AfterFunc(cleanupTimeout, func() {
		for _, child := range j.children {
			_ = child.Process.Kill()
		}
	})
	defer timer.Stop()
	j.running.Wait()
}
