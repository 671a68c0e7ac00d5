package capi_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestPreloadingStartsNoThread(t *testing.T) {
	must(t, buildAll())
	preload := "LD_PRELOAD=" + libraries + "/libnccl.so.2 " + libraries + "/libgoccl.so"
	out := run(t, []string{preload}, "cat", "/proc/self/status", "/proc/self/maps")
	wantParts(t, out, "Threads:\t1\n", "libnccl.so.2", "libgoccl.so")
	if strings.Contains(out, "libgoccl-core") {
		t.Error("the core was loaded")
	}
}

func TestFindingTheCore(t *testing.T) {
	must(t, buildAll())
	dir := t.TempDir()
	program := filepath.Join(dir, "dlopen")
	must(t, compile(program, "testdata/standalone/dlopen.c", "-I", include, "-ldl"))

	t.Run("by a relative path to a link, across dlclose", func(t *testing.T) {
		must(t, os.Symlink(libraries+"/libnccl.so.2", dir+"/link.so"))
		if out, err := try(dir, nil, program, "./link.so"); err != nil {
			t.Fatal(err, out)
		}
	})
	t.Run("missing", func(t *testing.T) {
		must(t, build("cp", libraries+"/libnccl.so.2", dir))
		out, _ := try(dir, nil, program, "./libnccl.so.2")
		wantParts(t, out, "libgoccl-core.so, which must lie beside this library")
	})
	t.Run("another library in its place", func(t *testing.T) {
		must(t, build("cp", libraries+"/libnccl.so.2", dir))
		must(t, build("cp", libraries+"/libgoccl.so", dir+"/libgoccl-core.so"))
		out, _ := try(dir, nil, program, "./libnccl.so.2")
		wantParts(t, out, "from another release")
	})
}

func TestPythonKeepsItsSignals(t *testing.T) {
	must(t, buildAll())
	python, err := exec.Command("python3", "-c", "import sys; print(sys.executable, end='')").Output()
	if err != nil {
		t.Skip("no python3")
	}
	const load = `
import ctypes, faulthandler, os, resource, signal, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def load():
    assert ctypes.CDLL(os.environ["LIBRARY"]).ncclCommInitAll(ctypes.byref(ctypes.c_void_p()), 1, None) == 0
`
	for script, want := range map[string]string{
		"faulthandler.enable(); load(); ctypes.string_at(0)":          "Fatal Python error: Segmentation fault",
		"load(); faulthandler.enable(); ctypes.string_at(0)":          "Fatal Python error: Segmentation fault",
		"load(); os.kill(os.getpid(), signal.SIGINT); time.sleep(50)": "KeyboardInterrupt",
		"load(); r, w = os.pipe(); os.close(r); os.write(w, b'x')":    "BrokenPipeError",
	} {
		out, _ := try(t.TempDir(), []string{"LIBRARY=" + libraries + "/libnccl.so.2"}, string(python), "-c", load+script)
		wantParts(t, out, want)
		if strings.Contains(out, "goroutine") {
			t.Errorf("%s: Go took the signal:\n%s", script, out)
		}
	}
}

func TestMakeWithoutGo(t *testing.T) {
	dir := t.TempDir()
	native := []string{"make", "-f", root + "/mk/native.mk", "GO=no-such-go", "native"}
	out, _ := try(dir, nil, native...)
	wantParts(t, out, "needs Go")

	must(t, build("bash", "-ec", `cd "$0"; mkdir -p build/lib/pkgconfig build/lib/cmake/goccl build/bin
		touch build/lib/pkgconfig/{nccl,goccl}.pc build/lib/cmake/goccl/gocclConfig{,Version}.cmake
		touch -d 2001-01-01 build/bin/goccl build/bin/goccl-nvml build/lib/libgoccl{-core.so,.so,.so.0,-python.so,-run.so,-share-gpu.so} build/lib/libnccl{.so.2,-checkpoint-shim.so}`, dir))
	if out, err := try(dir, nil, append(native, "--question")...); err != nil {
		t.Errorf("prebuilt files were not accepted: %v\n%s", err, out)
	}
}

func TestADriverThatLoadsLateIsNoticed(t *testing.T) {
	must(t, buildAll())
	dir := t.TempDir()
	must(t, compile(dir+"/empty.so", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", os.DevNull))
	must(t, compile(dir+"/driver", "testdata/standalone/driver.c", "-ldl"))
	run(t, nil, dir+"/driver", dir+"/empty.so")
}
