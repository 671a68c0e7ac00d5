package main

import (
	"encoding/json"
	"os"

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
		gpu.NVLinks = topo.CountLinks(func(link int) topo.LinkState { return linkState(device, link, knowsTypes) })
		gpus = append(gpus, gpu)
	}
	return gpus
}

func busIDOf(info nvml.PciInfo, result nvml.Return) string {
	if result != nvml.SUCCESS {
		return ""
	}
	return topo.PCIAddress(info.Domain, info.Bus, info.Device)
}

func linkState(device nvml.Device, index int, knowsTypes bool) topo.LinkState {
	enabled, result := device.GetNvLinkState(index)
	if result != nvml.SUCCESS || enabled != nvml.FEATURE_ENABLED {
		return topo.LinkState{}
	}
	state := topo.LinkState{Active: true, Remote: busIDOf(device.GetNvLinkRemotePciInfo(index))}
	if knowsTypes {
		kind, result := device.GetNvLinkRemoteDeviceType(index)
		state.TypeIsKnown, state.IsSwitch = result == nvml.SUCCESS, kind == nvml.NVLINK_DEVICE_TYPE_SWITCH
	}
	return state
}
