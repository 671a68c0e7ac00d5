package hold

import (
	"fmt"
	"os"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/pkg/errors"
	"go.uber.org/zap"

	"goccl/core/internal/gpu/kernels"
)

// trapping returns the state of a kernel that is about to trap.
func trapping(gpu GPU) *kernels.HoldState {
	c, pinned := New(time.Minute, zap.NewNop()), new(states)
	c.Attach(unsafe.Slice((*byte)(unsafe.Pointer(pinned)), unsafe.Sizeof(*pinned)), 1, gpu)
	pinned.eager.Trapping.Store(1)
	c.Fail(errors.New("stop"))
	return &pinned.eager
}

func awaitTrap(t *testing.T, state *kernels.HoldState) {
	t.Helper()
	for start := time.Now(); state.MayTrap.Load() == 0; time.Sleep(time.Millisecond) {
		if time.Since(start) > 10*time.Second {
			t.Fatal("the kernel may never trap")
		}
	}
}

func TestAProcessWhoseFaultIsLostExits(t *testing.T) {
	for name, faulted := range map[string]func() bool{
		"the driver denies it": func() bool { return false },
		"the driver blocks":    func() bool { <-t.Context().Done(); return true },
	} {
		exited := make(chan struct{})
		trapping(GPU{Name: fmt.Sprint(os.Getpid(), name), Faulted: faulted, Exit: func() { close(exited) }, ExitAfter: 10 * time.Millisecond})
		select {
		case <-exited:
		case <-time.After(10 * time.Second):
			t.Errorf("the process goes on when %s", name)
		}
	}
}

func TestProcessesOfOneGPUTakeTurnsToTrap(t *testing.T) {
	var faulted atomic.Bool
	gpu := GPU{Name: fmt.Sprint(os.Getpid()), Faulted: faulted.Load, Exit: func() { t.Error("a process exits") }, ExitAfter: time.Minute}
	start := time.Now()
	awaitTrap(t, trapping(gpu))
	second := trapping(gpu)
	time.Sleep(50 * time.Millisecond)
	if second.MayTrap.Load() != 0 && time.Since(start) < longestTurn {
		t.Error("the second traps before the first has faulted")
	}
	faulted.Store(true)
	awaitTrap(t, second)
}
