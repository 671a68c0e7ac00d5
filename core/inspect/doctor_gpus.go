package inspect

import (
	"context"
	"fmt"
	"strings"

	"goccl/core/internal/config"
	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu"
)

const oldestDriver, oldestGPU = 12000, 70

func (f *findings) examineGPUs(ctx context.Context, settings *config.Settings) {
	devices, err := cuda.Devices()
	f.checkGPUs(gpu.Possible(), cuda.Version(), devices, err)
	if len(devices) == 0 || cuda.Version() < oldestDriver {
		return
	}
	if driver, err := cuda.Load(); err != nil {
		f.problem("driver", "Install NVIDIA's driver again.", "%s", reason(err))
	} else {
		f.tryGPUs(ctx, driver, devices, settings)
	}
}

func (f *findings) checkGPUs(hasDeviceFiles bool, version int, devices []cuda.Device, err error) {
	switch {
	case err == nil && version >= oldestDriver:
		f.note("driver", "for CUDA %d.%d", version/1000, version%1000/10)
	case !hasDeviceFiles:
		f.note("driver", "there is no NVIDIA GPU, so only host memory can be used")
	case err == nil:
		f.problem("driver", "Install NVIDIA's driver 525 or later.", "it is for CUDA %d.%d, and goccl needs 12.0", version/1000, version%1000/10)
	default:
		f.problem("driver", "See that nvidia-smi works and shows driver 525 or later, that CUDA_VISIBLE_DEVICES names a GPU, "+
			"and that a container was given the GPUs.", "%s", reason(err))
	}
	for i, d := range devices {
		var peers []string
		for other, can := range d.Peers {
			if can {
				peers = append(peers, fmt.Sprint(other))
			}
		}
		if d.SM < oldestGPU {
			f.problem("GPUs", "Hide it with CUDA_VISIBLE_DEVICES.", "GPU %d, %s, has compute capability %.1f, and goccl needs 7.0",
				i, d.Model, float64(d.SM)/10)
		} else {
			f.note("GPUs", "GPU %d: %s, with peer access to [%s]", i, d.Model, strings.Join(peers, " "))
		}
	}
}

// tryGPUs runs a job's self-test on each GPU, and then between each two that have passed.
func (f *findings) tryGPUs(ctx context.Context, driver cuda.Driver, devices []cuda.Device, settings *config.Settings) {
	sound := make([]bool, len(devices))
	for i, d := range devices {
		if d.SM < oldestGPU || ctx.Err() != nil {
			continue
		}
		trial, err := gpu.Try(ctx, driver, [2]int{i, i}, config.SYS, "")
		if why := failureIn(trial, err); why != "" {
			f.problem("GPUs", "See in nvidia-smi that it has free memory, no errors, and a compute mode that admits this process.",
				"GPU %d cannot run goccl's kernels: %s", i, why)
		} else {
			sound[i] = true
			f.note("GPUs", "GPU %d runs goccl's kernels", i)
		}
	}
	if settings.NoP2P {
		f.note("peer access", "not used, because of NCCL_P2P_DISABLE")
		return
	}
	var passed, denied []string
	for a := range sound {
		for b := a + 1; b < len(sound) && ctx.Err() == nil; b++ {
			if !sound[a] || !sound[b] {
				continue
			}
			trial, err := gpu.Try(ctx, driver, [2]int{a, b}, settings.Routing.PeerLevel, settings.TopologyFile)
			switch why := failureIn(trial, err); {
			case why != "":
				f.problem("peer access", "Turn off PCIe access control (ACS) and boot with iommu=pt, or set NCCL_P2P_DISABLE=1.",
					"GPUs %d and %d claim it, but as ranks 0 and 1 they fail: %s", a, b, why)
			case trial.Refusal == "":
				passed = append(passed, fmt.Sprint(a, "-", b))
			default:
				denied = append(denied, fmt.Sprint(a, "-", b))
			}
		}
	}
	if passed != nil {
		f.note("peer access", "the self-test passes between GPUs %s", strings.Join(passed, " "))
	}
	if denied != nil {
		f.note("peer access", "denied by the driver or NCCL_P2P_LEVEL, so host memory is used, between GPUs %s", strings.Join(denied, " "))
	}
}

// failureIn is empty if the GPUs have done all that their hardware and the settings allow.
func failureIn(trial gpu.Trial, err error) string {
	switch {
	case err != nil:
		return reason(err)
	case trial.Unexpected:
		return trial.Refusal
	default:
		return ""
	}
}
