package inspect

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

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

func TestEveryHostOfADumpIsShown(t *testing.T) {
	for format, parts := range map[Format][]string{
		Text: {"Host 1 of 2, with host_hash 0x1a2b", "GPU0 X NV18", "Host 2 of 2", "GPU0 X NV4"},
		JSON: {`"host_hash": "0x3c4d"`, `"GPU1": "NV18"`, `"GPU1": "NV4"`},
	} {
		var out strings.Builder
		if err := Topology(&out, "../internal/topo/testdata/two_hosts.xml", format); err != nil {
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
	wantParts(t, routes(), "0 NIC0 (PIX, GDR) GPU0 (NV2) GPU3 (SYS, host) GPU1 (NV5) GPU2", "2 NIC0 (PXB, GDR) GPU2 (NV5) GPU1")
	wantParts(t, routes(), "would use host memory: GPU1 to GPU3 is SYS, and peer memory is allowed up to PXB")
	t.Setenv("NCCL_P2P_LEVEL", "sys")
	if strings.Contains(routes(), "every hop") {
		t.Errorf("the routes are:\n%s", routes())
	}
	t.Setenv("NCCL_NET_GDR_LEVEL", "1")
	wantParts(t, routes(), "(PIX, GDR) GPU0 (NV2) GPU3 (SYS) GPU1 (NV5) GPU2", "2 NIC0 (PXB) GPU2")
	t.Setenv("NCCL_P2P_DISABLE", "1")
	wantParts(t, routes(), "GPU0 (NV2, host) GPU3")
}

func TestTheHelpersGPUsAreShown(t *testing.T) {
	helper := filepath.Join(t.TempDir(), "helper")
	script := `#!/bin/sh
[ -z "$LD_BIND_NOW" ] && echo '[{"UUID": "GPU-a", "BusID": "0000:f1:00.0", "NVLinks": [{"Count": 3, "Switch": true}]}]'`
	if err := os.WriteFile(helper, []byte(script), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("LD_BIND_NOW", "1")
	if gpus := askNVML(helper); len(gpus) != 1 || gpus[0].NVLinks[0].Count != 3 || askNVML(helper+"?") != nil {
		t.Errorf("%+v", gpus)
	}
}
