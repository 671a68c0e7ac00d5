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
	patience = 10 * time.Minute // for any one step, before its ranks count as hung
	grace    = 10 * time.Second // to exit when asked
	sweepUp  = 2 * time.Second  // for mpirun to remove its files once its ranks are dead
)

// A launch says how to start a team.
type launch struct {
	argv    []string // the socket's name is appended
	env     []string // defaults: the user's environment overrides them
	spawner bool     // the command starts every rank itself, as mpirun does
}

// A team is a set of workers, in rank order once they have joined, and the processes that we started to get them.
type team struct {
	workers  []*worker
	children []*exec.Cmd
	running  sync.WaitGroup
	exits    chan error // has room for each child's
	output   output
}

// output passes on what a team's processes print, until it is muted.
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

// startTeam returns when every worker has connected. All that they print goes to stderr.
func startTeam(ctx context.Context, l launch, h hosts, stderr io.Writer) (_ *team, err error) {
	t := &team{exits: make(chan error, h.ranks), output: output{to: stderr}}
	defer func() {
		if err != nil {
			t.kill()
		}
	}()
	for _, place := range h.places() {
		if err := t.startAt(ctx, l, place, len(t.workers)+place.ranks); err != nil {
			return nil, err
		}
	}
	return t, t.each(ctx, func(_ int, w *worker) error {
		hello, err := w.reply()
		if err == nil && hello != greeting {
			return errors.Errorf("it speaks %q and this command %q: build both again", hello, greeting)
		}
		return err
	})
}

// startAt brings the team up to so many ranks.
func (t *team) startAt(ctx context.Context, l launch, at place, ranks int) error {
	name := "goccl-bench-" + rand.Text()
	var listener *net.UnixListener
	if err := at.do(func() (err error) {
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: "@" + name, Net: "unix"})
		return err
	}); err != nil {
		return errors.Wrap(err, "listen for the ranks")
	}
	defer listener.Close()
	for len(t.children) < ranks && (!l.spawner || len(t.children) == 0) {
		if err := t.start(l, name, at); err != nil {
			return err
		}
	}
	for deadline := time.Now().Add(patience); len(t.workers) < ranks; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case exit := <-t.exits:
			return errors.Errorf("%s ended before its ranks started: %v", l.argv[0], exit)
		default:
		}
		if time.Now().After(deadline) {
			return errors.Errorf("only %d of %d ranks started in %v", len(t.workers), ranks, patience)
		}
		if err := t.accept(listener); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return errors.Wrap(err, "accept a rank")
		}
	}
	return nil
}

func (t *team) start(l launch, socket string, at place) error {
	child := exec.Command(l.argv[0], slices.Concat(l.argv[1:], []string{socket})...)
	child.Env = slices.Concat(l.env, os.Environ())
	child.Stdout, child.Stderr, child.WaitDelay = &t.output, &t.output, sweepUp
	// A group of its own keeps Ctrl-C from it, so that one orderly kill does the job.
	child.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if err := at.do(child.Start); err != nil {
		return errors.Wrap(err, "start the ranks")
	}
	t.children = append(t.children, child)
	t.running.Go(func() {
		if err := child.Wait(); err != nil {
			t.exits <- err
		}
	})
	if l.spawner { // even a clean exit is a failure while ranks are missing
		go func() {
			t.running.Wait()
			select {
			case t.exits <- nil:
			default:
			}
		}()
	}
	return nil
}

// accept waits briefly for one worker. Anyone may dial an abstract socket, so it admits only this user's processes.
func (t *team) accept(listener *net.UnixListener) error {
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
		t.workers = append(t.workers, &worker{conn, bufio.NewReader(conn), process})
	}
	return err
}

// each runs a step for all workers at once. It returns at the first failure, as the others may then wait forever; the
// team is then good only for kill.
func (t *team) each(ctx context.Context, step func(rank int, w *worker) error) error {
	results := make(chan error, len(t.workers))
	for rank, w := range t.workers {
		go func() { results <- errors.Wrapf(step(rank, w), "rank %d", rank) }()
	}
	timeout := time.NewTimer(patience)
	defer timeout.Stop()
	for range t.workers {
		select {
		case err := <-results:
			if err != nil {
				return t.explain(err)
			}
		case <-timeout.C:
			return errors.Errorf("the ranks did not answer for %v", patience)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// explain adds the exit status to the news that a worker is gone.
func (t *team) explain(err error) error {
	if errors.Is(err, errGone) {
		select {
		case exit := <-t.exits:
			if exit != nil {
				return errors.Errorf("%v (%v)", err, exit)
			}
		case <-time.After(sweepUp):
		}
	}
	return err
}

// tell gives every worker one command, and returns rank 0's results.
func (t *team) tell(ctx context.Context, command ...any) (string, error) {
	results := make([]string, len(t.workers))
	if err := t.each(ctx, func(rank int, w *worker) (err error) {
		results[rank], err = w.ask(command...)
		return err
	}); err != nil {
		return "", err
	}
	return results[0], nil
}

// dismiss lets the workers leave their communicators, which is where a library reports a late failure.
func (t *team) dismiss(ctx context.Context) error {
	for _, w := range t.workers {
		_ = w.conn.CloseWrite()
	}
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	err := t.each(ctx, func(_ int, w *worker) error {
		if _, err := w.reply(); !errors.Is(err, errGone) {
			return err
		}
		return nil
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return errors.Errorf("the ranks did not exit within %v", grace)
	}
	return err
}

// kill returns when no process of the team is left.
func (t *team) kill() {
	t.output.muted.Store(true) // mpirun would report these deaths as a failure of the job
	for _, w := range t.workers {
		_ = w.process.Kill()
		_ = w.process.Release()
		_ = w.conn.Close()
	}
	for _, child := range t.children {
		_ = child.Process.Signal(syscall.SIGTERM)
	}
	timer := time.AfterFunc(sweepUp, func() {
		for _, child := range t.children {
			_ = child.Process.Kill()
		}
	})
	defer timer.Stop()
	t.running.Wait()
}
