package topo

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"goccl/core/internal/config"
)

// The GPUs of testdata/nvml.c.
const (
	onSwitch = iota + 1
	hiddenSwitch
	bridged
	plain
	partitioned
	lost
	hung
	secretMode
	mostLinks
)

// fakeNVML builds testdata/nvml.c. calls returns an I for each initialisation so far, and an S for each shutdown.
func fakeNVML(t *testing.T, flags ...string) (library string, calls func() string) {
	t.Helper()
	header, err := exec.CommandContext(t.Context(), "go", "list", "-f", "{{.Dir}}", "github.com/NVIDIA/go-nvml/pkg/nvml").Output()
	if err != nil {
		t.Fatal(err)
	}
	directory := t.TempDir()
	library = filepath.Join(directory, "libnvidia-ml.so.1")
	flags = append(flags, "-shared", "-fPIC", "-I", strings.TrimSpace(string(header)), "-o", library, "testdata/nvml.c")
	output, err := exec.CommandContext(t.Context(), "cc", flags...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	t.Setenv("FAKE_NVML_LOG", filepath.Join(directory, "log"))
	return library, func() string { return readLine(directory, "log") }
}

func TestLinksFromNVML(t *testing.T) {
	library, calls := fakeNVML(t)
	cache := linkCache{library: library, timeout: time.Minute}
	const strange, instance = 0xee, 0xf1
	bridge := []NVLink{{Target: "0002:3b:04.0", Count: 4}}
	cases := []struct {
		name  string
		uuid  byte
		busID string
		want  linkAnswer
	}{
		{"switches", onSwitch, "", linkAnswer{[]NVLink{{"0000:c0:00.0", 6, true}, {"0000:c1:00.0", 6, true}}, true}},
		{"hidden switches", hiddenSwitch, "", linkAnswer{[]NVLink{{"", 12, true}}, true}},
		{"the most links", mostLinks, "", linkAnswer{[]NVLink{{"", 36, true}}, true}},
		{"a bridge", bridged, "", linkAnswer{bridge, true}},
		{"by bus id", strange, "0001:a3:00.0", linkAnswer{bridge, true}},
		{"the UUID before the bus id", bridged, "0001:a1:00.0", linkAnswer{bridge, true}},
		{"no NVLink", plain, "", linkAnswer{nil, true}},
		{"MIG by its UUID", instance, "0001:a1:00.0", linkAnswer{nil, true}},
		{"MIG by its GPU's bus id", strange, "0001:a5:00.0", linkAnswer{nil, true}},
		{"MIG by its GPU's UUID", partitioned, "", linkAnswer{nil, true}},
		{"perhaps MIG", secretMode, "", linkAnswer{}},
		{"a lost GPU", lost, "", linkAnswer{}},
		{"no such GPU", strange, "0001:01:00.0", linkAnswer{}},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			links, known := cache.get(gpuIdentity{[16]byte{c.uuid}, c.busID})
			wantEqual(t, linkAnswer{links, known}, c.want)
		})
	}
	wantEqual(t, calls(), strings.Repeat("IS", len(cases)))
}

func TestNVMLIsAskedOnce(t *testing.T) {
	library, calls := fakeNVML(t)
	cache := linkCache{library: library, timeout: time.Minute}
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			links, _ := cache.get(gpuIdentity{uuid: [16]byte{hiddenSwitch}})
			wantEqual(t, links, []NVLink{{"", 12, true}})
			clear(links) // a caller owns its copy
		})
	}
	callers.Wait()
	wantEqual(t, calls(), "IS")
}

func TestLinksAreUnknownWithoutAWorkingNVML(t *testing.T) {
	wantUnknown := func(t *testing.T, library string, timeout time.Duration, gpu byte) {
		cache := linkCache{library: library, timeout: timeout}
		links, known := cache.get(gpuIdentity{uuid: [16]byte{gpu}})
		wantEqual(t, linkAnswer{links, known}, linkAnswer{})
	}
	t.Run("missing", func(t *testing.T) { wantUnknown(t, filepath.Join(t.TempDir(), "none.so"), time.Minute, onSwitch) })
	for _, defect := range []string{"NO_DRIVER", "OLD_DRIVER"} {
		t.Run(defect, func(t *testing.T) {
			library, calls := fakeNVML(t, "-D"+defect)
			wantUnknown(t, library, time.Minute, onSwitch)
			wantEqual(t, calls(), "") // a shutdown would undo the application's initialisation
		})
	}
	t.Run("hung", func(t *testing.T) {
		library, calls := fakeNVML(t)
		wantUnknown(t, library, 10*time.Millisecond, hung)
		for calls() == "" { // the abandoned call must not outlive its files
			time.Sleep(time.Millisecond)
		}
	})
}

// This runs in a process of its own, since the loader reads its settings only at the start.
func TestOwnLinksFindsTheLibraryUnderBindNow(t *testing.T) {
	if os.Getenv("GOCCL_TEST_CHILD") != "" {
		links, known := OwnLinks([16]byte{0xee}, "00000001:A3:00.0")
		fmt.Println(links, known)
		os.Exit(0)
	}
	library, _ := fakeNVML(t)
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), "GOCCL_TEST_CHILD=1", "LD_BIND_NOW=1", "LD_LIBRARY_PATH="+filepath.Dir(library))
	output, err := child.CombinedOutput()
	wantEqual(t, fmt.Sprint(string(output), err), "[{0002:3b:04.0 4 false}] true\n<nil>")
}

func TestRanksThatEachKnowOnlyTheirOwnLinks(t *testing.T) {
	const a, b, third = "00f0:0a:00.0", "00f0:0b:00.0", "00f0:0c:00.0"
	to := func(target string) []NVLink { return []NVLink{{Target: target, Count: 4}} }
	toSwitch := func(target string) []NVLink { return []NVLink{{Target: target, Count: 18, Switch: true}} }
	// A file without links, as clouds supply, must not hide the ranks' own.
	file := filepath.Join(t.TempDir(), "topology.xml")
	err := os.WriteFile(file, []byte(`<system version="1"><cpu numaid="0"><pci busid="`+a+`" class="0x030200"/></cpu></system>`), 0o600)
	if err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		ofA, ofB []NVLink
		linked   bool
	}{
		"switches":               {toSwitch("00f0:c0:00.0"), toSwitch("00f0:c1:00.0"), true},
		"hidden switches":        {toSwitch(""), toSwitch(""), true},
		"each other":             {to(b), to(a), true},
		"one bridged to a third": {to(third), nil, false},
		"both to a third":        {to(third), to(third), false},
		"one on a switch":        {toSwitch(""), to(third), false},
		"no links":               {nil, nil, false},
	} {
		for _, file := range []string{"", file} {
			m, err := Discover(file, []GPUInfo{{BusID: a, NVLinks: c.ofA}, {BusID: b, NVLinks: c.ofB}})
			if err != nil {
				t.Fatal(err)
			}
			gpus := m.Among([]string{a, b}, func(int, int) bool { return false })
			if there, back := gpus.Level(0, 1), gpus.Level(1, 0); there != back || (there == config.NVL) != c.linked {
				t.Errorf("%s, with the file %q: the levels are %v and %v", name, file, there, back)
			}
		}
	}
}
