package capi_test

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"goccl/core"
)

var (
	root, _   = filepath.Abs("../..")
	libraries = filepath.Join(root, "build/lib")
	include   = filepath.Join(root, "capi/include")
	scratch   string
)

func TestMain(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "goccl-capi"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(scratch)
	m.Run()
}

func build(command ...string) error {
	if out, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", strings.Join(command, " "), err, out)
	}
	return nil
}

func compile(output string, args ...string) error {
	return build(append([]string{"cc", "-std=gnu11", "-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-Wextra", "-Werror",
		"-pthread", "-o", output}, args...)...)
}

var buildAll = sync.OnceValue(func() error {
	// Go's test cache watches the files that the test itself looks at, but not those that make does.
	for _, dir := range []string{"capi", "core", "internal", "transport", "mk", "go.sum", "tests/capi/testdata"} {
		err := filepath.Walk(filepath.Join(root, dir), func(_ string, _ fs.FileInfo, err error) error { return err })
		if err != nil {
			return err
		}
	}
	if err := build("make", "-C", root, "-f", "mk/native.mk",
		"native"); err != nil {
		return err
	}
	return compileScenarios(filepath.Join(scratch, "scenarios"))
})

func compileScenarios(output string, flags ...string) error {
	sources, _ := filepath.Glob("testdata/*.c")
	return compile(output, slices.Concat(flags, sources, []string{"-I", include, `-DEXPECTED_VERSION="` + core.Version + `"`,
		"-L", libraries, "-lgoccl", "-l:libnccl.so.2", "-Wl,--disable-new-dtags,-rpath," + libraries})...)
}

// scenarios returns the program that holds testdata's scenarios.
func scenarios(t *testing.T) string {
	t.Helper()
	must(t, buildAll())
	return filepath.Join(scratch, "scenarios")
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// try runs a command in dir, with no settings but env, and ends whatever processes it leaves.
func try(dir string, env []string, command ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Dir, cmd.Env = dir, append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "TMPDIR=" + dir}, env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.WaitDelay = 2 * time.Second
	out, err := cmd.CombinedOutput()
	if cmd.Process != nil {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) // usually none is left
	}
	return string(out), err
}

// run returns the output of a command that must succeed, and leave no file in its home, temporary or working directory.
func run(t *testing.T, env []string, command ...string) string {
	t.Helper()
	dir := t.TempDir()
	out, err := try(dir, env, command...)
	if err != nil {
		t.Fatalf("%s: %v\n%s", strings.Join(command, " "), err, out)
	}
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("files were left: %v", left)
	}
	return out
}

func wantParts(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in:\n%s", part, text)
		}
	}
}

func TestScenarios(t *testing.T) {
	program := scenarios(t)
	for name := range strings.FieldsSeq(run(t, nil, program)) {
		t.Run(name, func(t *testing.T) { run(t, nil, program, name) })
	}
}

func TestAHealthyJobIsSilent(t *testing.T) {
	for _, env := range []string{"NCCL_IB_DISABLE=1", "LD_BIND_NOW=1", "GOGC=1", "GOMAXPROCS=1",
		"GOMEMLIMIT=4GB", "GODEBUG=cgocheck=2,inittrace=1"} {
		if out := run(t, []string{env}, scenarios(t), "plainJob"); out != "" {
			t.Errorf("with %s it printed:\n%s", env, out)
		}
	}
}

func TestFailuresAreLoggedByDefault(t *testing.T) {
	wantParts(t, run(t, nil, scenarios(t), "mismatchShowsBothCalls"),
		"ranks disagree", "  rank 0: AllReduce(count=4", "  rank 1: AllReduce(count=8")
}

func TestSettingsAreNotedOnceAProcess(t *testing.T) {
	env := []string{"GOCCL_TIMOUT=5", "NCCL_IB_TC=106", "NCCL_DEBUG=info"}
	out := run(t, env, scenarios(t), "oneThreadDrivesInitAll")
	for _, note := range []string{"the nearest is GOCCL_TIMEOUT", "NCCL_IB_TC is set, but goccl does not use it"} {
		if n := strings.Count(out, note); n != 1 {
			t.Errorf("%q appears %d times in:\n%s", note, n, out)
		}
	}
}

func TestKilledRanksLeaveNothingInDevShm(t *testing.T) {
	// Other programs use /dev/shm meanwhile, so the job gets one of its own.
	private := []string{"unshare", "--map-root-user", "--mount", "sh", "-ec",
		`mount -t tmpfs -o size=1m none /dev/shm; "$@"; ls -A /dev/shm`, "sh"}
	if out, err := try(t.TempDir(), nil, append(private, "true")...); err != nil {
		t.Skipf("cannot mount a private /dev/shm: %s", out)
	}
	quietly := []string{"sh", "-c", `"$0" killedRankIsNamed 2>/dev/null`, scenarios(t)}
	if out := run(t, nil, append(private, quietly...)...); out != "" {
		t.Errorf("left in /dev/shm:\n%s", out)
	}
}
