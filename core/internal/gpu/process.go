package gpu

import (
	"crypto/sha256"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/shared"
	"goccl/internal/random"
)

// Process is the GPUs of one process, which its communicators share.
type Process struct {
	id         uint64 // tells it from other processes; process ids could not, since containers reuse them
	mayHaveGPU func() bool
	devices    *device.Process
}

// ThisProcess uses NVIDIA's driver.
var ThisProcess = newProcess(cuda.Load, Possible)

// NewProcess returns a process of its own, whose driver is a double.
func NewProcess(driver cuda.Driver) *Process {
	return newProcess(func() (cuda.Driver, error) { return driver, nil }, func() bool { return true })
}

func newProcess(load func() (cuda.Driver, error), mayHaveGPU func() bool) *Process {
	devices := &device.Process{Load: load, NewEngine: shared.DefaultLimits().NewEngine}
	return &Process{id: random.Uint64(), mayHaveGPU: mayHaveGPU, devices: devices}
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
// there is only one. Containers with MIG instances of one card all see that card, but each has its own instance's capability files.
func (p *Process) visibleGPUs() uint64 {
	if !p.mayHaveGPU() {
		return 0
	}
	sum := sha256.Sum256([]byte(viewOfGPUs("/dev", config.Getenv("CUDA_VISIBLE_DEVICES"))))
	return binary.LittleEndian.Uint64(sum[:])
}

func viewOfGPUs(devices, visible string) string {
	usable := func(pattern string, access uint32) (names []string) {
		files, _ := filepath.Glob(filepath.Join(devices, pattern))
		for _, path := range files {
			if unix.Access(path, access) == nil {
				names = append(names, filepath.Base(path))
			}
		}
		return names
	}
	view := usable("nvidia[0-9]*", unix.R_OK|unix.W_OK)
	if len(view) != 1 || strings.Contains(visible, "MIG") {
		view = append(view, visible)
	}
	return strings.Join(append(view, usable("nvidia-caps/*", unix.R_OK)...), " ")
}
