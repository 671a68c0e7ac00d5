package main

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"goccl/core/internal/topo"
)

func main() {
	if json.NewEncoder(os.Stdout).Encode(queryGPUs(nvml.New())) != nil {
		os.Exit(1)
	}
}

// queryGPUs returns none if there is no NVML. It leaves out GPUs that this process may not open.
func queryGPUs(library nvml.Interface) (gpus []topo.GPUInfo) {
	if library.Init() != nvml.SUCCESS {
		return nil
	}
	defer library.Shutdown() //nolint:errcheck // all has been read
	count, _ := library.DeviceGetCount()
	// Calling a function that an old driver lacks would end the process.
	knowsTypes := library.Extensions().LookupSymbol("nvmlDeviceGetNvLinkRemoteDeviceType") == nil
	for index := range count {
		device, result := library.DeviceGetHandleByIndex(index)
		if result != nvml.SUCCESS {
			continue
		}
		var gpu topo.GPUInfo
		gpu.UUID, _ = device.GetUUID()
		gpu.Model, _ = device.GetName()
		major, minor, _ := device.GetCudaComputeCapability()
		gpu.SM, gpu.BusID = 10*major+minor, busIDOf(device.GetPciInfo())
		for link := range nvml.NVLINK_MAX_LINKS {
			addLink(&gpu, device, link, knowsTypes)
		}
		gpus = append(gpus, gpu)
	}
	return gpus
}

func busIDOf(info nvml.PciInfo, result nvml.Return) string {
	if result != nvml.SUCCESS {
		return ""
	}
	return topo.BusID(fmt.Sprintf("%x:%x:%x.0", info.Domain, info.Bus, info.Device))
}

func addLink(gpu *topo.GPUInfo, device nvml.Device, index int, knowsTypes bool) {
	if state, result := device.GetNvLinkState(index); result != nvml.SUCCESS || state != nvml.FEATURE_ENABLED {
		return
	}
	link := topo.NVLink{Target: busIDOf(device.GetNvLinkRemotePciInfo(index))}
	link.Switch = link.Target == ""
	if knowsTypes { // a virtual machine hides its switches
		if kind, result := device.GetNvLinkRemoteDeviceType(index); result == nvml.SUCCESS {
			link.Switch = kind == nvml.NVLINK_DEVICE_TYPE_SWITCH
		}
	}
	if link.Target == "" && !link.Switch {
		return
	}
	i := slices.IndexFunc(gpu.NVLinks, func(l topo.NVLink) bool { return l.Target == link.Target && l.Switch == link.Switch })
	if i < 0 {
		i = len(gpu.NVLinks)
		gpu.NVLinks = append(gpu.NVLinks, link)
	}
	gpu.NVLinks[i].Count++
}
