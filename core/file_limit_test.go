package core

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"goccl/core/internal/gpu"
)

// The limit holds only while the ranks connect, because the double of the driver keeps GPU memory in files.
func TestCUDACallsWorkUnderALimitOnFiles(t *testing.T) {
	var usual unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_FSIZE, &usual); err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		limit        int
		sharesMemory bool
	}{"too low for a link": {1 << 20, false}, "too low for the control block": {gpu.ControlBlockSize(2) - 1, true}} {
		t.Run(name, func(t *testing.T) {
			gpuRanks := func() []gpuRank {
				if err := unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: uint64(c.limit), Max: usual.Max}); err != nil {
					t.Fatal(err)
				}
				defer func() { _ = unix.Setrlimit(unix.RLIMIT_FSIZE, &usual) }() // a soft limit may always be raised again
				return connectGPURanks(t, 0, 0)
			}()
			if shares := !gpuRanks[0].mesh.IsRemote(1); shares != c.sharesMemory {
				t.Errorf("the ranks share memory: %t", shares)
			}
			eachGPURank(t, gpuRanks, func(onGPU gpuRank) error {
				data, buffer := onGPU.ints(1000, 1)
				return errors.Join(onGPU.Comm.Do(ctx, onGPU.on(sum(buffer))), onGPU.wantAll(data, 2))
			})
		})
	}
}
