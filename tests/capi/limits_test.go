package capi_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
)

// limitedProgram builds testdata/standalone/limited.c. It runs as another user, so it and its libraries lie where anyone
// can read them.
var limitedProgram = sync.OnceValues(func() (string, error) {
	dir := filepath.Join(scratch, "limited")
	if err := errors.Join(buildAll(), os.Chmod(scratch, 0o711), os.Mkdir(dir, 0o755)); err != nil {
		return "", err
	}
	if err := build("cp", libraries+"/libgoccl.so", libraries+"/libgoccl.so.0", libraries+"/libnccl.so.2", libraries+"/libgoccl-core.so", dir); err != nil {
		return "", err
	}
	return dir + "/limited", errors.Join(
		compile(dir+"/limited", "testdata/standalone/limited.c", "-I", include, "-L", dir, "-lgoccl", "-l:libnccl.so.2", "-Wl,-rpath,"+dir),
		build("chmod", "-R", "a+rX", dir))
})

// runLimited returns goccl's error, or "" if the job gave the right sum. Any other end, such as Go's dump, fails the test.
func runLimited(t *testing.T, env []string, job, limit string, value any) (refusal string) {
	t.Helper()
	program, err := limitedProgram()
	must(t, err)
	out, err := try(t.TempDir(), append(env, "NCCL_SOCKET_IFNAME=lo"), program, job, limit, fmt.Sprint(value))
	exit := new(exec.ExitError)
	switch {
	case err == nil:
		return ""
	case errors.As(err, &exit) && exit.ExitCode() == 77:
		t.Skip(out)
	case !errors.As(err, &exit) || exit.ExitCode() != 3:
		t.Fatalf("%s with %s %v: %v\n%.2000s", job, limit, value, err, out)
	}
	return out
}

// sweep tries values of a limit, alternating between the two fronts. Values below enough must be refused with a message
// that contains all the parts, and the others must work.
func sweep(t *testing.T, run func(front string, value int) string, from, to, step, enough int, parts ...string) {
	t.Helper()
	for i, value := 0, from; value <= to; i, value = i+1, value+step {
		refusal := run([]string{"nccl", "goccl"}[i%2], value)
		if value >= enough && refusal != "" {
			t.Fatalf("%d should be enough: %s", value, refusal)
		} else if value < enough {
			wantParts(t, refusal, parts...)
		}
	}
}

// statedNeed is the first number in an error.
func statedNeed(t *testing.T, refusal string) int {
	t.Helper()
	need, err := strconv.Atoi(regexp.MustCompile(`\d+`).FindString(refusal))
	if err != nil {
		t.Fatalf("no need is stated in %q", refusal)
	}
	return need
}

// Each error states how much is needed, and the job must work with that much or more. Values well above it are tried
// too, because there glibc's arenas could take the memory that Go needs.
func TestEveryValueOfALimitGivesAResultOrAnError(t *testing.T) {
	under := func(t *testing.T, limit string) func(string, int) string {
		return func(front string, value int) string { return runLimited(t, nil, front, limit, value) }
	}
	t.Run("ulimit -v", func(t *testing.T) {
		run := under(t, "address")
		need := statedNeed(t, run("nccl", 8))
		sweep(t, run, 1, need-2, 97, need, "ulimit -v", fmt.Sprint(need, " MiB"))
		sweep(t, run, need+2, need+1000, 71, need)
	})
	t.Run("ulimit -d", func(t *testing.T) {
		run := under(t, "data")
		need := statedNeed(t, run("nccl", 8))
		sweep(t, run, 1, need-2, 23, need, "ulimit -d", fmt.Sprint(need, " MiB"))
		sweep(t, run, need+4, need+50, 23, need)
	})
	t.Run("ulimit -n", func(t *testing.T) {
		run := under(t, "descriptors")
		need := statedNeed(t, run("nccl", 1))
		sweep(t, run, 0, need+3, 1, need, "ulimit -n", fmt.Sprint(need, " free file descriptors"))
	})
	t.Run("ulimit -u", func(t *testing.T) {
		const processes = 3
		run := under(t, "threads")
		need := statedNeed(t, run("nccl", processes))
		sweep(t, run, processes, processes+2*need+3, 1, processes+2*need, "ulimit -u", fmt.Sprint(need, " more threads"))
	})
}

// Over TCP, each rank of a process can keep five threads busy, which is more than the first reserve holds.
func TestEveryLimitOnThreadsWithEightRanksInAProcess(t *testing.T) {
	const enough = 1 + 16 + 5*7
	run := func(_ string, value int) string {
		return runLimited(t, []string{"NCCL_SHM_DISABLE=1"}, "together", "threads", value)
	}
	sweep(t, run, 14, enough+3, 3, enough, "ulimit -u")
}

func TestEveryValueOfPidsMaxGivesAResultOrAnError(t *testing.T) {
	const processes = 3
	group := newPidsGroup(t)
	run := func(front string, value int) string {
		must(t, os.WriteFile(group+"/pids.max", fmt.Append(nil, value), 0))
		return runLimited(t, nil, front, "cgroup", group+"/cgroup.procs")
	}
	need := statedNeed(t, run("nccl", processes))
	sweep(t, run, processes, processes+2*need+2, 2, processes+2*need, group+"/pids.max", fmt.Sprint(need, " more threads"))
}

// newPidsGroup makes a control group below this process's own.
func newPidsGroup(t *testing.T) string {
	groups := read(t, "/proc/self/cgroup")
	for prefix, mount := range map[string]string{":pids:": "/sys/fs/cgroup/pids", "0::": "/sys/fs/cgroup"} {
		_, path, found := strings.Cut(groups, prefix)
		path, _, _ = strings.Cut(path, "\n")
		if _, err := os.Stat(filepath.Join(mount, path, "cgroup.procs")); !found || err != nil {
			continue
		}
		group := filepath.Join(mount, path, fmt.Sprint("goccl-test-", os.Getpid()))
		if err := os.Mkdir(group, 0o755); err != nil {
			continue
		}
		t.Cleanup(func() { _ = os.Remove(group) })
		if _, err := os.Stat(group + "/pids.max"); err == nil {
			return group
		}
	}
	t.Skip("this user cannot make a control group with pids.max")
	return ""
}

func TestAFullLogOrTraceDoesNotEndTheHost(t *testing.T) {
	dir := t.TempDir()
	// The shell counts 512 bytes a block. The log is at the limit already, and the trace soon reaches it.
	must(t, os.WriteFile(dir+"/log", make([]byte, 2048), 0o600))
	env := []string{"NCCL_DEBUG=TRACE", "NCCL_DEBUG_SUBSYS=ALL", "NCCL_DEBUG_FILE=log", "GOCCL_TRACE=events", "NCCL_SOCKET_IFNAME=lo"}
	out, err := try(dir, env, "sh", "-c", `ulimit -f 4; exec "$0" collectivesOnOneRank`, scenarios(t))
	if err != nil {
		t.Fatal(err, out)
	}
	wantParts(t, out, "recording has stopped", "ulimit -f")
}

// A refusal leaves the process as it was, so a program that removes the cause can go on.
func TestPythonIsRefusedAndGoesOn(t *testing.T) {
	must(t, buildAll())
	python := os.Getenv("GOCCL_TEST_PYTHON")
	if python == "" {
		python = root + "/.venv/bin/python"
	}
	if _, err := os.Stat(python); err != nil {
		t.Skip(err)
	}
	const script = `
import os, resource, goccl
def start():
    try:
        goccl.Communicator.from_env().destroy()
        print("started")
    except goccl.Error as error:
        print(error)
for limit, value in (resource.RLIMIT_AS, 1 << 30), (resource.RLIMIT_NOFILE, 5):
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, before[1]))
    start()
    resource.setrlimit(limit, before)
    assert "libgoccl-core" not in open("/proc/self/maps").read()
start()
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
if os.fork() == 0:
    start()
    os._exit(0)
assert os.wait()[1] == 0
`
	out := run(t, []string{"PYTHONPATH=" + root + "/python", "PYTHONUNBUFFERED=1"}, python, "-B", "-c", script)
	wantParts(t, out, "ulimit -v", "ulimit -n", "started", "ulimit -f")
}
