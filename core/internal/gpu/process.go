package gpu

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/relay"
	"goccl/core/internal/gpu/sched"
	"goccl/core/internal/gpu/shared"
	"goccl/internal/random"
)

// Process is the GPUs of one process, which its communicators share.
type Process struct {
	id         uint64 // tells it from other processes; process ids could not, since containers reuse them
	mayHaveGPU func() bool
	limits     Limits
	devices    *device.Process
}

// Limits are a process's thresholds. A zero field stands for the default. All ranks of a communicator must have the same RailBytes.
type Limits struct {
	// FirstMessageWait is how long a first send or receive waits to learn the other ranks' GPUs. The stages of a pipeline all make
	// a call at about the same time, but a rank outside it may never make one.
	FirstMessageWait time.Duration

	// SelfTest is how long the test of the paths between GPUs may take.
	SelfTest time.Duration

	// RailBytes is the size from which a relayed call goes by rail.
	RailBytes int
}

// ThisProcess uses NVIDIA's driver.
var ThisProcess = newProcess(cuda.Load, Possible, Limits{})

// NewProcess returns a process of its own, whose driver is a double.
func NewProcess(driver cuda.Driver, limits Limits) *Process {
	return newProcess(func() (cuda.Driver, error) { return driver, nil }, func() bool { return true }, limits)
}

func newProcess(load func() (cuda.Driver, error), mayHaveGPU func() bool, limits Limits) *Process {
	limits.FirstMessageWait = cmp.Or(limits.FirstMessageWait, 3*time.Second)
	limits.SelfTest = cmp.Or(limits.SelfTest, sched.DefaultSelfTestLimit)
	limits.RailBytes = cmp.Or(limits.RailBytes, relay.DefaultRailBytes)
	devices := &device.Process{Load: load, NewEngine: shared.DefaultLimits().NewEngine}
	return &Process{id: random.Uint64(), mayHaveGPU: mayHaveGPU, limits: limits, devices: devices}
}

// Possible is false if this machine certainly has no NVIDIA GPU: it lacks the device files of Linux, WSL and Jetson.
var Possible = sync.OnceValue(func() bool {
	return slices.ContainsFunc([]string{"/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/nvmap"}, func(path string) bool {
		_, err := os.Lstat(path)
		return !os.IsNotExist(err)
	}) || cuda.Loaded()
})

// Knows reports whether the CUDA driver is loaded in this process and knows addr. It never loads the driver.
func Knows(addr unsafe.Pointer) bool { return cuda.Knows(device.Address(addr)) }

// visibleGPUs is equal for processes that see the same GPUs. A container or a cgroup hides some. So may CUDA_VISIBLE_DEVICES, unless
// there is only one.
func (p *Process) visibleGPUs() uint64 {
	if !p.mayHaveGPU() {
		return 0
	}
	files, _ := filepath.Glob("/dev/nvidia[0-9]*")
	view := slices.DeleteFunc(files, func(path string) bool { return unix.Access(path, unix.R_OK|unix.W_OK) != nil })
	if visible := config.Getenv("CUDA_VISIBLE_DEVICES"); len(view) != 1 || strings.Contains(visible, "MIG") {
		view = append(view, visible)
	}
	sum := sha256.Sum256([]byte(strings.Join(view, " ")))
	return binary.LittleEndian.Uint64(sum[:])
}
