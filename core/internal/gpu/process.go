package gpu

import (
	"crypto/sha256"
	"encoding/binary"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/shared"
)

// Process is the GPUs of one process, which its communicators share.
type Process struct {
	id         uint64 // tells it from other processes; process ids could not, since containers reuse them
	mayHaveGPU func() bool
	newComm    func(shared.Params) *shared.Comm
}

// ThisProcess uses NVIDIA's driver.
var ThisProcess = &Process{id: rand.Uint64(), mayHaveGPU: shared.Possible, newComm: shared.New}

// NewProcess returns a process of its own, whose driver is a double.
func NewProcess(driver cuda.Driver) *Process {
	return &Process{id: rand.Uint64(), mayHaveGPU: func() bool { return true }, newComm: shared.NewOver(driver)}
}

// Knows reports whether the CUDA driver is loaded in this process and knows addr. It never loads the driver.
func Knows(addr unsafe.Pointer) bool { return shared.Knows(addr) }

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
