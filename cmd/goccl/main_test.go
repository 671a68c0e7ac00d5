package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// tree is laid out like build/. The toy library stands in goccl's place, so these tests judge the tool alone.
var tree string

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "goccl" {
		main()
	}
	if err := makeTree(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer os.RemoveAll(tree)
	m.Run()
}

func makeTree() (err error) {
	if tree, err = os.MkdirTemp("", "goccl test "); err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	sources, _ := filepath.Glob("worker/*.c")
	for _, argv := range [][]string{
		{"mkdir", tree + "/bin", tree + "/lib"},
		{"cp", self, tree + "/bin/goccl"},
		slices.Concat([]string{"cc", "-O1", "-Wall", "-Wextra", "-Werror", "-o", tree + "/bin/goccl-bench-worker"},
			sources, []string{"-ldl"}),
		compileToy("kNone", tree+"/lib/libnccl.so.2"),
		{"cc", "-D_GNU_SOURCE", "-O2", "-shared", "-fPIC", "-o", tree + "/lib/libgoccl-run.so", "../../capi/front/run.c", "-ldl"},
	} {
		if output, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("%v: %w\n%s", argv, err, output)
		}
	}
	return nil
}

func compileToy(fault, path string) []string {
	return []string{"cc", "-shared", "-fPIC", "-pthread", "-DFAULT=" + fault, "-o", path, "testdata/toy.c", "-lm"}
}

func faultyLibrary(t *testing.T, fault string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "libfaulty.so")
	argv := compileToy(fault, path)
	if output, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return path
}

// A session is one run of `goccl bench`, with a temporary directory that also marks its processes.
type session struct {
	*exec.Cmd
	scratch        string
	stdout, stderr bytes.Buffer
}

func newSession(t *testing.T, flags string, more ...string) *session {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	args := slices.Concat(strings.Fields("bench --rounds 1 --time 1ns "+flags), more)
	s := &session{Cmd: exec.CommandContext(ctx, tree+"/bin/goccl", args...), scratch: t.TempDir()}
	python, _ := filepath.Abs("../../python")
	s.Env = append(os.Environ(), "TMPDIR="+s.scratch, "PYTHONPATH="+python)
	s.Stdout, s.Stderr = &s.stdout, &s.stderr
	return s
}

// processes lists the /proc directories of the command and of all its live descendants.
func (s *session) processes() []string {
	all, _ := filepath.Glob("/proc/[0-9]*")
	return slices.DeleteFunc(all, func(directory string) bool {
		environment, _ := os.ReadFile(directory + "/environ")
		return !bytes.Contains(environment, []byte("TMPDIR="+s.scratch+"\x00"))
	})
}

func (s *session) awaitNoProcess(t *testing.T) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); len(s.processes()) > 0; time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("processes were left: %v", s.processes())
		}
	}
}

type results struct {
	Schema int
	Rows   []struct {
		Op, Type string
		Ranks    int
		Bytes    int64
		InPlace  bool `json:"in_place"`
		Speedup  float64
		Results  []struct {
			Name, Type string
			Rounds     []float64 `json:"rounds_us"`
		}
	}
}

func succeed(t *testing.T, flags string, more ...string) (r results) {
	t.Helper()
	s := newSession(t, "--json "+flags, more...)
	if err := s.Run(); err != nil {
		t.Fatalf("%v\n%s", err, &s.stderr)
	}
	if err := json.Unmarshal(s.stdout.Bytes(), &r); err != nil || r.Schema != 1 {
		t.Fatalf("%v\n%s", err, &s.stdout)
	}
	s.awaitNoProcess(t)
	if left, _ := filepath.Glob(s.scratch + "/goccl*"); len(left) > 0 {
		t.Errorf("files were left: %v", left)
	}
	return r
}

func needMPI(t *testing.T, name string) {
	t.Helper()
	s := newSession(t, "--size 8 --ranks 1 --peers "+name)
	if s.Run() != nil && strings.Contains(s.stderr.String(), "found no "+name) {
		t.Skip("run `make peers` to install " + name)
	}
}

func TestEveryOperationAndType(t *testing.T) {
	for flags, rows := range map[string]int{
		"--op all --type all --ranks 1,3 --size 10K":                               9 * 12 * 2,
		"--op all --type int8,float64 --ranks 2 --size 1,9K --out-of-place --work": 9 * 2 * 2,
	} {
		if r := succeed(t, "--peers none "+flags); len(r.Rows) != rows {
			t.Errorf("%s gave %d rows, want %d", flags, len(r.Rows), rows)
		}
	}
}

// The toy library dies if it meets a subnormal or overflows.
func TestTimedDataStaysOrdinary(t *testing.T) {
	succeed(t, "--peers none --op all_reduce,reduce --type f16,bf16,e4m3 --ranks 2,3,4 --size 16 --time 30ms")
}

func TestTable(t *testing.T) {
	s := newSession(t, "--peers none --size 8,4KiB --rounds 3 --lib", tree+"/lib/libnccl.so.2")
	if err := s.Run(); err != nil {
		t.Fatalf("%v\n%s", err, &s.stderr)
	}
	for _, want := range []string{"NCCL 2.12.3", "median of 3 rounds", "all_reduce, float32, in place, 2 ranks",
		"busbw GB/s  libnccl µs   speedup\n", "\n         8 B ", "\n       4 KiB "} {
		if !strings.Contains(s.stdout.String(), want) {
			t.Errorf("no %q in:\n%s", want, &s.stdout)
		}
	}
}

func TestPlot(t *testing.T) {
	directory := t.TempDir()
	for _, c := range []struct{ name, flags, want string }{
		{"a b.SVG", "--size 4K,8 --op gather,reduce", ">libnccl<"},
		{"one.png", "--size 8 -n 1", "PNG"},
		{"one.pdf", "--size 5", "%PDF"},
	} {
		s := newSession(t, "--peers none --rounds 1 "+c.flags+" --lib", tree+"/lib/libnccl.so.2", "--plot", directory+"/"+c.name)
		if err := s.Run(); err != nil {
			t.Fatalf("%v\n%s", err, &s.stderr)
		}
		if picture, _ := os.ReadFile(directory + "/" + c.name); !strings.Contains(string(picture), c.want) {
			t.Errorf("no %q in %s", c.want, c.name)
		}
	}
	for name, want := range map[string]string{"plot.txt": "ends in .svg", "absent/plot.svg": "no such file", "one.png/plot.svg": "not a directory"} {
		if s := newSession(t, "--plot", directory+"/"+name); s.Run() == nil || !strings.Contains(s.stderr.String(), want) || s.stdout.Len() > 0 {
			t.Errorf("%s: %s", name, &s.stderr)
		}
	}
}

func TestFaultsAreCaught(t *testing.T) {
	for _, c := range []struct{ fault, flags, want string }{
		{"kLastElement", "--size 400K", "rank 1: wrong result after 1 call: element 102399 is "},
		{"kSkip", "--size 4K", "rank 1: wrong result after 1 call: element 0 is "},
		{"kSkip", "--size 4K --out-of-place", "element 0 is unwritten"},
		{"kOverrun", "--size 4K", "rank 1: wrong result: memory past the end"},
		{"kStale", "--size 4K --rounds 2", "rank 1: wrong result"},
		{"kLate", "--size 8 --time 1s", "wrong result after"},
		{"kCrash", "--size 4K", "rank 1: its process ended (signal: killed)"},
		{"kError", "--size 4K", "rank 1: ncclAllReduce returned 3: planted failure"},
		{"kDestroy", "--size 4K", "stopping libfaulty: rank 1: ncclCommDestroy returned 5"},
	} {
		t.Run(c.fault, func(t *testing.T) {
			s := newSession(t, "--peers none "+c.flags+" --lib", faultyLibrary(t, c.fault))
			_ = s.Run()
			if got := s.stderr.String(); s.ProcessState.ExitCode() != 1 || !strings.Contains(got, c.want) {
				t.Errorf("%v, and no %q in:\n%s", s.ProcessState, c.want, got)
			}
			s.awaitNoProcess(t)
		})
	}
}

func TestMissingLibraryIsNamed(t *testing.T) {
	s := newSession(t, "--peers none --lib /no/such/libnccl.so")
	if s.Run() == nil || !strings.Contains(s.stderr.String(), "/no/such/libnccl.so") {
		t.Errorf("%v:\n%s", s.ProcessState, &s.stderr)
	}
}

// The driver is a double on host memory. This shows that the worker drives it in order, and nothing about a GPU.
func TestCUDAWithADoubleOfTheDriver(t *testing.T) {
	directory := t.TempDir()
	compile := exec.Command("cc", "-shared", "-fPIC", "-o", directory+"/libcuda.so.1", "testdata/driver.c")
	if output, err := compile.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	t.Setenv("LD_LIBRARY_PATH", directory)
	s := newSession(t, "--device cuda --work --op all --size 8,300K")
	if err := s.Run(); err != nil {
		t.Fatalf("%v\n%s", err, &s.stderr)
	}
	for _, want := range []string{"; double, 1 GPU", "an NCCL_HOSTID for each rank", "with work between calls"} {
		if !strings.Contains(s.stdout.String(), want) {
			t.Errorf("no %q in:\n%s", want, &s.stdout)
		}
	}
	s = newSession(t, "--device cuda --size 4K --lib", faultyLibrary(t, "kLastElement"))
	if s.Run() == nil || !strings.Contains(s.stderr.String(), "element 1023 is") {
		t.Errorf("%v:\n%s", s.ProcessState, &s.stderr)
	}
}

func TestMPI(t *testing.T) {
	for _, name := range []string{"mpich", "openmpi"} {
		t.Run(name, func(t *testing.T) {
			needMPI(t, name)
			for _, flags := range []string{"--ranks 3", "--ranks 2 --out-of-place"} {
				for _, row := range succeed(t, "--op all --type all --size 12K --peers "+name+" "+flags).Rows {
					want := row.Type
					if strings.Contains(want, "float16") || strings.Contains(want, "float8") {
						want = "float32"
					}
					if len(row.Results) != 2 || row.Results[1].Type != want || row.Speedup <= 0 {
						t.Errorf("%+v", row)
					}
				}
			}
			if row := succeed(t, "--type bf16 --size 2 --peers "+name).Rows[0]; len(row.Results) != 1 {
				t.Errorf("MPI has no float32 of 2 bytes, but: %+v", row)
			}
		})
	}
}

func TestGloo(t *testing.T) {
	python := "../../.venv/bin/python"
	if _, err := os.Stat(python); err != nil {
		t.Skip("run `make build` to install torch")
	}
	r := succeed(t, "--peers gloo --work --op all --type bf16,int8,e5m2 --size 20,100K --python", python)
	if last := r.Rows[len(r.Rows)-1]; len(r.Rows) != 9*3*2 || last.Results[1].Name != "gloo" {
		t.Errorf("%+v", r)
	}
}

// While one library hangs, every process must be asleep. Then a signal must leave none.
func TestOthersSleepAndSignalsLeaveNothing(t *testing.T) {
	library := faultyLibrary(t, "kHang")
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		s := newSession(t, "--size 4K --lib", library) // with every MPI that is installed
		s.Stderr = nil
		stderr, err := s.StderrPipe()
		if err != nil || s.Start() != nil {
			t.Fatal("cannot start the command")
		}
		for lines := bufio.NewScanner(stderr); lines.Text() != "hanging"; {
			if !lines.Scan() {
				t.Fatal("the command ended early")
			}
		}
		processes := s.processes()
		if len(processes) < 5 {
			t.Errorf("only %v are running", processes)
		}
		for deadline := time.Now().Add(30 * time.Second); slices.ContainsFunc(processes, awake); {
			time.Sleep(10 * time.Millisecond)
			if time.Now().After(deadline) {
				t.Error("a process stays awake")
				break
			}
		}
		_ = s.Process.Signal(signal)
		_ = s.Wait()
		if signal == syscall.SIGINT && s.ProcessState.ExitCode() != 130 {
			t.Errorf("Ctrl-C gave %v", s.ProcessState)
		}
		s.awaitNoProcess(t)
	}
}

func awake(process string) bool {
	threads, _ := filepath.Glob(process + "/task/*/status")
	return slices.ContainsFunc(threads, func(path string) bool {
		status, _ := os.ReadFile(path)
		return bytes.Contains(status, []byte("State:\tR"))
	})
}
