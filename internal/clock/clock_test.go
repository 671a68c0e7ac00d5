package clock

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pkg/errors"
)

const (
	asChild    = "child"
	childLimit = time.Second
)

func TestMain(m *testing.M) {
	if len(os.Args) == 2 && os.Args[1] == asChild {
		waitInEveryWay()
		return
	}
	os.Exit(m.Run())
}

// waitInEveryWay starts a timeout of each kind and stops its own process. It prints the system's time as each one expires.
func waitInEveryWay() {
	start := Now()
	timer := NewTimer(childLimit)
	ctx, cancel := WithTimeout(context.Background(), childLimit)
	defer cancel()
	conn, _ := net.Pipe()
	defer LimitIO(conn, childLimit)()
	var waits sync.WaitGroup
	for name, wait := range map[string]func(){
		"timer":   func() { <-timer.C },
		"context": func() { <-ctx.Done() },
		"read":    func() { _, _ = conn.Read(make([]byte, 1)) },
		"poll": func() {
			for Since(start) < childLimit {
				time.Sleep(10 * time.Millisecond)
			}
		},
	} {
		waits.Go(func() {
			wait()
			fmt.Println(name, time.Now().UnixNano())
		})
	}
	_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	waits.Wait()
}

func TestNoTimeoutCountsAStop(t *testing.T) {
	child := exec.CommandContext(t.Context(), os.Args[0], asChild)
	output, _ := child.StdoutPipe() // Start fails if this did
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	var status syscall.WaitStatus
	if _, err := syscall.Wait4(child.Process.Pid, &status, syscall.WUNTRACED, nil); err != nil || !status.Stopped() {
		t.Fatalf("the child did not stop: %v, %v", status, err)
	}
	time.Sleep(3 * childLimit / 2)
	resumed := time.Now()
	if err := child.Process.Signal(syscall.SIGCONT); err != nil {
		t.Fatal(err)
	}
	expired := 0
	for lines := bufio.NewScanner(output); lines.Scan(); expired++ {
		var name string
		var at int64
		if _, err := fmt.Sscan(lines.Text(), &name, &at); err != nil {
			t.Fatal(err)
		}
		if after := time.Unix(0, at).Sub(resumed); after < childLimit/4 {
			t.Errorf("the %s expired %v after the process resumed", name, after)
		}
	}
	if err := child.Wait(); err != nil || expired != 4 {
		t.Errorf("%d timeouts expired: %v", expired, err)
	}
}

func TestTimersAreExactWhileTheProcessRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		system, start := time.Now(), Now()
		timer := NewTimer(time.Second)
		if !timer.Reset(time.Minute) {
			t.Error("a new timer was not pending")
		}
		<-timer.C
		if time.Since(system) != time.Minute || Since(start) != time.Minute {
			t.Errorf("a minute took %v, and %v on the clock", time.Since(system), Since(start))
		}

		timer.Reset(time.Second)
		time.Sleep(2 * time.Second)
		if timer.Stop() || len(timer.C) > 0 {
			t.Error("an expired timer was pending, or kept its value after Stop")
		}
	})
}

func TestSamplingEndsWhenNothingIsPending(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		process.mu.Lock()
		process.startSampler() // in this bubble
		process.mu.Unlock()
		sampling := func() bool {
			time.Sleep(2 * linger)
			process.mu.Lock()
			defer process.mu.Unlock()
			return process.sampling
		}
		parent, cancel := context.WithCancel(t.Context())
		_, release := WithTimeout(parent, time.Hour)
		defer release()
		if !sampling() {
			t.Error("a pending timeout would miss a stop")
		}
		cancel()
		if sampling() {
			t.Error("an idle process still wakes")
		}
	})
}

// Package context is the reference.
func TestContextsEndLikeTheStandardOnes(t *testing.T) {
	type constructor func(context.Context, time.Duration, error) (context.Context, context.CancelFunc)
	late, byParent := errors.New("late"), errors.New("by the parent")
	story := func(ending string, limit time.Duration, withTimeout constructor) (told string) {
		synctest.Test(t, func(t *testing.T) {
			parent, cancelParent := context.WithCancelCause(t.Context())
			defer cancelParent(nil)
			ctx, cancel := withTimeout(parent, limit, late)
			defer cancel()
			child, cancelChild := context.WithCancel(ctx)
			defer cancelChild()
			longer, cancelLonger := withTimeout(child, time.Hour, errors.New("too late"))
			defer cancelLonger()
			left, limited := Remaining(longer)
			_, detachedIsLimited := Remaining(WithoutCancel(ctx))
			told = fmt.Sprint(ctx.Err(), left, limited, detachedIsLimited)
			start := time.Now()
			switch ending {
			case "cancel":
				cancel()
			case "parent":
				cancelParent(byParent)
			}
			told += fmt.Sprint(ctx.Err())
			for _, c := range []context.Context{ctx, child, longer} {
				<-c.Done()
				told += fmt.Sprint("; ", time.Since(start), c.Err(), context.Cause(c))
			}
		})
		return told
	}
	for _, ending := range []string{"timeout", "cancel", "parent"} {
		for _, limit := range []time.Duration{0, time.Minute} {
			if got, want := story(ending, limit, WithTimeoutCause), story(ending, limit, context.WithTimeoutCause); got != want {
				t.Errorf("%s, %v:\n got %s\nwant %s", ending, limit, got, want)
			}
		}
	}
}

func TestALiftedLimitLeavesTheConnectionUsable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		lift := LimitIO(near, time.Second)
		if _, err := near.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("at the limit: %v", err)
		}
		lift()
		LimitIO(near, time.Second)()
		time.AfterFunc(time.Minute, func() { _ = far.Close() })
		if _, err := near.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Errorf("without a limit: %v", err)
		}
	})
}

func TestPollingAllocatesNothing(t *testing.T) {
	ctx, cancel := WithTimeout(t.Context(), time.Hour)
	defer cancel()
	if n := testing.AllocsPerRun(1000, func() { Remaining(ctx) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
