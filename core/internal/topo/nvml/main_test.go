package main

import (
	"fmt"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxh100"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/server"

	"goccl/core/internal/cuda"
	"goccl/core/internal/topo"
)

// dgx adds what go-nvml's mock lacks: bus ids, and 18 links a GPU to switches that a virtual machine hides.
func dgx() *server.Server {
	s := dgxh100.New()
	for i, d := range s.Devices {
		device := d.(*server.Device)
		device.UUID = fmt.Sprintf("GPU-%02x000000-0000-0000-0000-000000000000", i)
		device.GetPciInfoFunc = func() (nvml.PciInfo, nvml.Return) { return nvml.PciInfo{Bus: uint32(0x80 - i)}, nvml.SUCCESS }
		device.GetNvLinkStateFunc = func(link int) (nvml.EnableState, nvml.Return) {
			if link >= 18 {
				return 0, nvml.ERROR_INVALID_ARGUMENT
			}
			if i == 7 && link < 2 {
				return nvml.FEATURE_DISABLED, nvml.SUCCESS
			}
			return nvml.FEATURE_ENABLED, nvml.SUCCESS
		}
		device.GetNvLinkRemotePciInfoFunc = func(int) (nvml.PciInfo, nvml.Return) { return nvml.PciInfo{}, nvml.ERROR_NOT_SUPPORTED }
		device.GetNvLinkRemoteDeviceTypeFunc = func(int) (nvml.IntNvLinkDeviceType, nvml.Return) {
			return nvml.NVLINK_DEVICE_TYPE_SWITCH, nvml.SUCCESS
		}
	}
	return s
}

// describe lists each GPU's UUID, its CUDA devices, and its path to the last GPU.
func describe(t *testing.T, library nvml.Interface, visible ...cuda.Device) (text string) {
	gpus := topo.Probe(t.TempDir(), topo.Merge(queryGPUs(library), visible)).Devices(topo.GPU)
	for _, gpu := range gpus {
		text += fmt.Sprint(gpu.UUID[4:6], gpu.Ordinals, topo.Between(gpu.Node, gpus[len(gpus)-1].Node).String(), " ")
	}
	return text
}

func TestGPUsAreKnownByUUID(t *testing.T) {
	// CUDA_VISIBLE_DEVICES names NVML's GPU 5, and then two MIG instances of its GPU 0.
	got := describe(t, dgx(), cuda.Device{UUID: [16]byte{5}},
		cuda.Device{UUID: [16]byte{0xa1}, BusID: "0000:80:00.0"}, cuda.Device{UUID: [16]byte{0xa2}, BusID: "0000:80:00.0"})
	if want := "07[]NV16 06[]NV18 05[0]NV18 04[]NV18 03[]NV18 02[]NV18 01[]NV18 00[1 2]X "; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestWithoutNVMLTheDriverIsBelieved(t *testing.T) {
	absent := dgx()
	absent.InitFunc = func() nvml.Return { return nvml.ERROR_LIBRARY_NOT_FOUND }
	got := describe(t, absent, cuda.Device{UUID: [16]byte{1}, BusID: "0000:3B:00.0"}, cuda.Device{UUID: [16]byte{2}, BusID: "0000:1A:00.0"})
	if got != "02[1]PHB 01[0]X " {
		t.Error(got)
	}
}
