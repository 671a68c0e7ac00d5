package inspect

import (
	"encoding/json"
	"fmt"
	"strings"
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
			} else if i == 7 && link < 2 {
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

func TestGPUsAreKnownByUUID(t *testing.T) {
	// CUDA_VISIBLE_DEVICES names NVML's GPU 5, and then two MIG instances of its GPU 0.
	visible := []cuda.Device{{UUID: [16]byte{5}}, {UUID: [16]byte{0xa1}, BusID: "0000:80:00.0"}, {UUID: [16]byte{0xa2}, BusID: "0000:80:00.0"}}
	rows := rowsOf(topo.Probe(t.TempDir(), topo.Merge(nvmlCards(dgx()), visible)))
	var got string
	for _, r := range rows {
		got += fmt.Sprint(r.UUID[4:6], r.CUDA, r.Paths["GPU7"], " ")
	}
	if want := "07[]NV16 06[]NV18 05[0]NV18 04[]NV18 03[]NV18 02[]NV18 01[]NV18 00[1 2]X "; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestWithoutNVMLTheDriverIsBelieved(t *testing.T) {
	absent := dgx()
	absent.InitFunc = func() nvml.Return { return nvml.ERROR_LIBRARY_NOT_FOUND }
	visible := []cuda.Device{{UUID: [16]byte{1}, BusID: "0000:3B:00.0"}, {UUID: [16]byte{2}, BusID: "0000:1A:00.0"}}
	rows := rowsOf(topo.Probe(t.TempDir(), topo.Merge(nvmlCards(absent), visible)))
	if got := fmt.Sprint(len(rows), rows[0].CUDA, rows[0].UUID, rows[0].Paths); got != "2 [1]GPU-02000000-0000-0000-0000-000000000000map[GPU0:X GPU1:PHB]" {
		t.Error(got)
	}
}

const mixed = "../internal/topo/testdata/mixed.xml"

func wantParts(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func TestEveryFormat(t *testing.T) {
	for format, parts := range map[Format][]string{
		Text: {"GPU0 X PIX PXB NV2 PIX PHB SYS 0 NIC0 GPU1", "NIC1: eth0"}, JSON: {`"nearest_adapter": "NIC0"`, `"GPU3": "NV2"`},
		DOT: {`-- NVSwitch [label="NV6"`, `label="NIC0\n0000:1c:00.0\nmlx5_0"`}, XML: {`<net name="eth0" speed="10000"/>`},
	} {
		var out strings.Builder
		if err := Topology(&out, mixed, format); err != nil || format == JSON && !json.Valid([]byte(out.String())) {
			t.Error(format, err)
		}
		wantParts(t, out.String(), parts...)
	}
}

func TestRoutesFollowTheSettings(t *testing.T) {
	routes := func() string {
		r, err := Route(mixed, 2)
		if err != nil {
			t.Fatal(err)
		}
		return r.String()
	}
	wantParts(t, routes(), "0 NIC0 (PIX, GDR) GPU0 (NV2) GPU3 (SYS, host) GPU1 (NV5) GPU2 (PXB, GDR) NIC0")
	t.Setenv("NCCL_P2P_LEVEL", "sys")
	t.Setenv("NCCL_NET_GDR_LEVEL", "1")
	wantParts(t, routes(), "(PIX, GDR) GPU0 (NV2) GPU3 (SYS) GPU1 (NV5) GPU2 (PXB) NIC0")
	t.Setenv("NCCL_P2P_DISABLE", "1")
	wantParts(t, routes(), "GPU0 (NV2, host) GPU3")
}
