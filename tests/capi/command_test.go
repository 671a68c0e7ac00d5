package capi_test

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"goccl/core"
)

var command = root + "/build/bin/goccl"

func TestRunExecutesTheProgramInPlace(t *testing.T) {
	must(t, buildAll())
	script := `grep -c libnccl /proc/$$/maps >/dev/null && ls /proc/$$/task | wc -l && printf '[%s]' "$LD_PRELOAD" "$@"`
	out := run(t, []string{"LD_PRELOAD=libm.so.6"}, command, "run", "sh", "-c", script, "sh", "two words", "--help")
	if want := "1\n[" + libraries + "/libnccl.so.2:" + libraries + "/libgoccl-run.so:libm.so.6][two words][--help]"; out != want {
		t.Errorf("got %q, want %q", out, want)
	}
	for want, argv := range map[int][]string{42: {"sh", "-c", "exit 42"}, 127: {"no-such-program"}, 126: {"/dev/null"}} {
		var exit *exec.ExitError
		if out, err := try(t.TempDir(), nil, append([]string{command, "run", "--"}, argv...)...); !errors.As(err, &exit) || exit.ExitCode() != want {
			t.Errorf("%v: %v, want status %d\n%s", argv, err, want, out)
		}
	}
}

// XGBoost opens NVIDIA's library so. The program's other libraries must still be found along its own RUNPATH.
func TestRunReplacesAnNCCLThatIsOpenedByItsPath(t *testing.T) {
	must(t, buildAll())
	dir, source := t.TempDir(), root+"/tests/capi/testdata/standalone/by_path.c"
	for _, name := range []string{"libnccl.so.2", "libnccl-net.so"} {
		must(t, build("cc", "-DLIBRARY", "-shared", "-fPIC", "-o", dir+"/"+name, source))
	}
	must(t, build("cc", "-o", dir+"/program", source, "-Wl,--enable-new-dtags,-rpath,$ORIGIN", "-ldl"))
	argv := []string{dir + "/program", dir + "/libnccl.so.2", "libnccl-net.so"}
	if alone, under := run(t, nil, argv...), run(t, nil, append([]string{command, "run", "--"}, argv...)...); alone != "1\n1\n" || under != "23203\n1\n" {
		t.Errorf("the versions are %q alone, and %q under goccl run", alone, under)
	}
}

func TestShareGPUGivesEachWorkerAGPU(t *testing.T) {
	must(t, buildAll())
	const show = `echo $LOCAL_RANK $GOCCL_LOCAL_RANK $CUDA_VISIBLE_DEVICES`
	launcher := show + `; for r in 0 1 2; do LOCAL_RANK=$r LOCAL_WORLD_SIZE=3 sh -c '` + show + `; sh -c "` + strings.ReplaceAll(show, "$", `\$`) + `"'; done`
	for flag, want := range map[string]string{
		"--share-gpu":       "4, GPU-ab\n" + strings.ReplaceAll("0 0 4\n0 0 4\n1 1 GPU-ab\n1 1 GPU-ab\n2 2 4\n2 2 4\n", "\n", ",1001,1002\n"),
		"--local-rank-zero": "4, GPU-ab\n0 0 4\n0 0 4\n0 1 GPU-ab\n0 1 GPU-ab\n0 2 4\n0 2 4\n",
	} {
		for _, shell := range []string{"sh", "bash"} {
			script := strings.Replace(launcher, "sh -c", shell+" -c", 1)
			out := run(t, []string{"CUDA_VISIBLE_DEVICES=4, GPU-ab"}, command, "run", flag, "--", "sh", "-c", script)
			if out != want {
				t.Errorf("with %s, %s workers got\n%swant\n%s", flag, shell, out, want)
			}
		}
	}
	hidden := `LOCAL_RANK=1 sh -c 'CUDA_VISIBLE_DEVICES= sh -c "echo [\$CUDA_VISIBLE_DEVICES]"'`
	if out := run(t, []string{"CUDA_VISIBLE_DEVICES=4"}, command, "run", "--share-gpu", "--", "sh", "-c", hidden); out != "[]\n" {
		t.Errorf("a worker hid the GPUs from its child, which saw %q", out)
	}
	renumbered := `LOCAL_RANK=1 env LOCAL_RANK=0 printenv CUDA_VISIBLE_DEVICES`
	if out := run(t, []string{"CUDA_VISIBLE_DEVICES=4,5"}, command, "run", "--share-gpu", "--", "sh", "-c", renumbered); out != "5\n" {
		t.Errorf("a worker on GPU 5 gave its child LOCAL_RANK=0, and the child saw %q", out)
	}
	if out := run(t, nil, command, "run", "--", "sh", "-c", "LOCAL_RANK=3 sh -c '"+show+"'"); out != "3\n" {
		t.Errorf("without the flag: %q", out)
	}
}

func TestShareGPULetsEachLocalRankNameTheWorkersGPU(t *testing.T) {
	must(t, buildAll())
	dir, source := t.TempDir(), root+"/tests/capi/testdata/standalone/device_numbers.c"
	standIns := map[string]string{"libcuda.so.1": "11", "libnvidia-ml.so.1": "11", "libcudart.so.12": "12", "libcudart.so.13": "13"}
	for name, release := range standIns {
		must(t, build("cc", "-DLIBRARY="+release, "-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,"+name, "-o", dir+"/"+name, source))
	}
	must(t, build("cc", "-o", dir+"/program", source, dir+"/libcuda.so.1", "-Wl,-rpath,$ORIGIN", "-ldl", "-pthread"))
	worker := []string{"LOCAL_RANK=1", "LOCAL_WORLD_SIZE=3"}
	for _, gpus := range []string{"4,5", "GPU-4,GPU-5"} {
		run(t, append(worker, "CUDA_VISIBLE_DEVICES="+gpus), command, "run", "--share-gpu", "--", dir+"/program")
	}
	out, err := try(dir, worker, command, "run", "--share-gpu", "--local-rank-zero", "--", dir+"/program")
	if err == nil || !strings.Contains(out, "value == workers") {
		t.Errorf("with --local-rank-zero, CUDA should count one GPU: %v\n%s", err, out)
	}
}

// torch's CUDA library needs every NCCL name that it was built with.
func TestTorchLoadsOnTheDropIn(t *testing.T) {
	python := os.Getenv("GOCCL_TEST_PYTHON")
	if python == "" {
		t.Skip("GOCCL_TEST_PYTHON names no interpreter; `make test` sets it")
	}
	must(t, buildAll())
	out, err := try(t.TempDir(), nil, "sh", "-c", `LD_BIND_NOW=1 LD_DEBUG=bindings "$0" run -- "$1" -c 'import torch; print("imported")' 2>&1 |
		grep -E '^imported|libtorch_cuda.so .* symbol .nccl'`, command, python)
	ours := strings.Count(out, " to "+libraries+"/libnccl.so.2 ")
	if err != nil || !strings.Contains(out, "imported\n") || ours != strings.Count(out, "symbol") {
		t.Errorf("%v\n%s", err, out)
	}
	t.Logf("torch binds %d names to the drop-in", ours)
}

func TestTheMPIExampleRunsOnAnInstalledCopy(t *testing.T) {
	home, _ := os.UserHomeDir()
	mpi, prefix := home+"/.cache/goccl/mpich", t.TempDir()+"/a place"
	if _, err := os.Stat(mpi); err != nil && os.Getenv("CI") == "" {
		t.Skip("run `make peers`")
	}
	must(t, buildAll())
	must(t, build("make", "-C", root, "install", "PREFIX="+prefix))
	wantParts(t, run(t, nil, prefix+"/bin/goccl", "run", "--", "cat", "/proc/self/maps"), prefix+"/lib/libnccl.so.2")
	for _, lib := range []string{libraries, prefix + "/lib"} {
		program := t.TempDir() + "/sum"
		must(t, build("sh", "-c", `eval cc -Wall -Werror '"$1"' -o '"$2"' '-I"$3/include" -L"$3/lib" -Wl,-rpath,"$3/lib"' -lmpi `+
			`$(PKG_CONFIG_PATH="$4/pkgconfig" pkg-config --cflags --libs nccl)`, "sh", root+"/examples/mpi_all_reduce.c", program, mpi, lib))
		env := []string{"LD_LIBRARY_PATH=" + lib, "UCX_TLS=self,sm", "FI_PROVIDER=shm,tcp", "FI_TCP_IFACE=lo"}
		out := run(t, env, mpi+"/bin/mpirun", "-n", "3", "-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", program)
		if strings.Count(out, "3 ranks, whose numbers add up to 3") != 3 {
			t.Error(out)
		}
	}
}

func TestPkgConfigAndCMakeFindTheLibrary(t *testing.T) {
	prefix, project := t.TempDir()+"/a place", t.TempDir()
	must(t, buildAll())
	must(t, build("make", "-C", root, "install", "PREFIX="+prefix))
	must(t, os.WriteFile(project+"/main.c", []byte(`#include <goccl.h>
#include <stdio.h>
int main(void) { return printf("%s %s", GOCCL_VERSION, gocclVersion()) < 0 || GOCCL_VERSION_CODE < 200; }`), 0o600))
	must(t, os.WriteFile(project+"/CMakeLists.txt", []byte(`cmake_minimum_required(VERSION 3.16)
project(main C)
find_package(goccl 0.2 REQUIRED)
add_executable(main main.c)
target_link_libraries(main goccl::goccl)`), 0o600))
	scripts := []string{`eval cc main.c -o main $(PKG_CONFIG_PATH="$1/lib/pkgconfig" pkg-config --cflags --libs goccl); LD_LIBRARY_PATH="$1/lib" ./main`}
	if _, err := exec.LookPath("cmake"); err == nil || os.Getenv("CI") != "" {
		scripts = append(scripts, `b=$(mktemp -d -p .); cmake -B $b -DCMAKE_PREFIX_PATH="$1"; cmake --build $b; $b/main`)
	}
	for _, place := range []string{root + "/build", prefix} {
		for _, script := range scripts {
			wantParts(t, run(t, nil, "sh", "-ec", `cd "$0"; `+script, project, place), core.Version+" "+core.Version)
		}
	}
	wantParts(t, run(t, nil, prefix+"/bin/goccl", "--version"), "goccl "+core.Version)
}
