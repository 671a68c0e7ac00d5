package network_test

import (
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

	"goccl/internal/netns"
)

// output runs a program to its end, and returns what it printed and its status.
func output(t *testing.T, host *netns.Host, env []string, argv ...string) (string, int) {
	t.Helper()
	return launch(t, host, env, argv...).finish()
}

func (p *process) finish() (text string, status int) {
	for line := range p.lines {
		text += line + "\n"
	}
	_ = p.Wait()
	return text, p.ProcessState.ExitCode()
}

// awaitStates asks until a job's ranks are in the given states.
func awaitStates(t *testing.T, want string, ask func() (string, int)) {
	t.Helper()
	for deadline := time.Now().Add(hangTimeout); ; time.Sleep(50 * time.Millisecond) {
		var answer struct {
			Communicators []struct{ Ranks []struct{ State string } }
		}
		text, _ := ask()
		must(t, json.Unmarshal([]byte(text), &answer))
		if fmt.Sprint(answer.Communicators) == want {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("want %s, got:\n%s", want, text)
		}
	}
}

// asNobody copies the command to where another user can run it, and returns how. It needs a real root.
func asNobody(t *testing.T) []string {
	directory, err := os.MkdirTemp("", "goccl-test")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(directory) })
	must(t, exec.Command("sh", "-ec", `cp "$1" "$0"; chmod 755 "$0"`, directory, command(t)).Run())
	argv := []string{"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", "HOME=/", directory + "/goccl"}
	if err := exec.Command(argv[0], append(argv[1:], "version")...).Run(); err != nil {
		t.Skip("cannot become another user: ", err)
	}
	return argv
}

func TestStatusShowsAHungJob(t *testing.T) {
	t.Parallel()
	h, goccl := simulate(t, netns.Config{Hosts: 2}), command(t)
	r := job{script: short, hosts: []*netns.Host{h[0], h[0], h[1], h[1]}, env: []string{"GOCCL_STALL_WARNING=1"}}.ready(t)
	must(t, r.all[3].Process.Signal(syscall.SIGSTOP))
	ranks{all: []*process{r.all[0], r.all[2]}}.proceed()
	for _, host := range h {
		awaitStates(t, "[{[{waiting} {busy} {waiting} {stopped}]}]", func() (string, int) { return output(t, host, nil, goccl, "status", "--json") })
	}
	text, _ := output(t, h[0], nil, goccl, "status")
	t.Log(text)
	wantParts(t, text, "4 ranks", "host1", fmt.Sprint(r.all[3].Process.Pid), " s  call 2, ", "after call 1, ")

	watch := launch(t, h[0], nil, goccl, "status", "--watch")
	watch.expect(t, "job")
	watch.expect(t, "job")
	for deadline := time.Now().Add(hangTimeout); ; time.Sleep(50 * time.Millisecond) {
		if log := r.all[0].log.String() + r.all[2].log.String(); strings.Contains(log, "has waited") || time.Now().After(deadline) {
			wantParts(t, log, "rank 1 (host host0", "busy outside goccl", "rank 3 (host host1", "stopped")
			break
		}
	}

	nobody := asNobody(t)
	text, _ = output(t, h[0], nil, append(nobody, "status")...)
	wantParts(t, text, "No job of yours")
	if python := "/usr/bin/python3"; exec.Command(python, "-V").Run() == nil {
		text, _ = output(t, h[0], nil, append(nobody[:6:6], python, "-c", `
import socket
for name in {line.split()[-1] for line in open("/proc/net/unix") if "@goccl-status" in line}:
    s = socket.socket(socket.AF_UNIX)
    s.connect("\0" + name[1:])
    try:
        s.sendall(b"{}\n")
        print("read", len(s.recv(1000)))
    except ConnectionError:
        print("read", 0)`)...)
		if text != "read 0\nread 0\n" {
			t.Errorf("another user %s", text)
		}
	}
}

func TestStatusAsksAServer(t *testing.T) {
	t.Parallel()
	h, goccl := simulate(t, netns.Config{Hosts: 3}), command(t)
	token := []string{"GOCCL_TOKEN=a long text"}
	server, _ := serve(t, h[0], "0.0.0.0:7000", token...)
	served := short
	served.Server, served.Job = fmt.Sprint(h[0].IPv4, ":7000"), "j"
	r := job{script: served, hosts: []*netns.Host{h[1], h[2], h[2]}, env: token}.ready(t)
	ask := func() (string, int) { return output(t, h[0], token, goccl, "status", "7000", "--json") }
	awaitStates(t, "[{[{busy} {busy} {busy}]}]", ask)
	if text, status := output(t, h[0], []string{"GOCCL_TOKEN=another"}, goccl, "status", "7000"); status != 1 || text != "" {
		t.Errorf("a wrong token got: %s", text)
	}

	must(t, server.Process.Kill())
	_ = server.Wait()
	serve(t, h[0], "0.0.0.0:7000", token...)
	must(t, r.all[0].Process.Kill())
	awaitStates(t, "[{[{gone} {busy} {busy}]}]", ask)
}

func TestAServerWithNoTokenShowsUsersOnlyTheirOwnJobs(t *testing.T) {
	_, address := serve(t, nil, "0")
	job{script: script{Size: 2, Server: address}}.ready(t)
	awaitStates(t, "[{[{busy} {busy}]}]", func() (string, int) { return output(t, nil, nil, command(t), "status", address, "--json") })
	otherUser := launch(t, nil, nil, append(asNobody(t), "status", address)...)
	if text, status := otherUser.finish(); status != 1 || text != "" {
		t.Errorf("another user got: %s", text)
	}
	wantParts(t, otherUser.log.String(), "belongs to another user")
}

type slice struct {
	Ph, Name, Cat string
	Pid, Tid      int
	Ts, Dur       float64
	Args          struct{ Event, Parent, Seq uint64 }
}

// The Trace Event Format wants the complete events of a thread to nest.
func wantNested(t *testing.T, all []slice) {
	const rounding = 1e-4
	stacks, kinds := map[int][]slice{}, map[string]string{}
	for _, s := range all {
		stack := stacks[s.Tid]
		for len(stack) > 0 && stack[len(stack)-1].Ts+stack[len(stack)-1].Dur <= s.Ts+rounding {
			stack = stack[:len(stack)-1]
		}
		if n := len(stack); s.Dur < 0 || s.Ts < 0 || n > 0 && s.Ts+s.Dur > stack[n-1].Ts+stack[n-1].Dur+rounding {
			t.Fatalf("%+v does not nest in %+v", s, stack)
		}
		stacks[s.Tid] = append(stack, s)
		kinds[fmt.Sprint(s.Pid, s.Args.Event)] = s.Cat
		levels := []string{"", "group", "call", "run", "channel", "network", "step"}
		if parent := kinds[fmt.Sprint(s.Pid, s.Args.Parent)]; parent != levels[slices.Index(levels, s.Cat)-1] {
			t.Fatalf("%+v is inside a %s", s, parent)
		}
	}
}

func TestTracesMergeAcrossClocks(t *testing.T) {
	t.Parallel()
	directory, goccl := filepath.Join(t.TempDir(), "events"), command(t)
	j := job{script: short, env: []string{"GOCCL_TRACE=" + directory}}
	j.Size, j.adjust = 3, func(s *script, env *[]string) { *env = append(*env, fmt.Sprint("NCCL_HOSTID=", min(s.Rank, 1))) }
	clockRemark := "share a clock"
	if ahead := []string{"unshare", "--time", "--monotonic", "5000"}; exec.Command(ahead[0], append(ahead[1:], "true")...).Run() == nil {
		j.wrappers, clockRemark = map[int][]string{1: ahead, 2: ahead}, "aligned to within"
	}
	for _, p := range j.run(t).all {
		p.finish()
	}
	text, _ := output(t, nil, nil, goccl, "trace", directory, "-o", directory+"/all.json")
	t.Log(text)
	wantParts(t, text, "AllReduce  2 MiB", "3 processes", clockRemark)

	var timeline struct{ TraceEvents []slice }
	data, _ := os.ReadFile(directory + "/all.json")
	must(t, json.Unmarshal(data, &timeline))
	all := slices.DeleteFunc(timeline.TraceEvents, func(s slice) bool { return s.Ph == "M" })
	wantNested(t, all)
	if !slices.ContainsFunc(all, func(s slice) bool { return s.Cat == "step" }) {
		t.Error("there is no step")
	}
	// No rank can finish the first all-reduce before all have begun it.
	first := slices.DeleteFunc(all, func(s slice) bool { return s.Args.Seq != 2 })
	for _, a := range first {
		if len(first) != 3 || slices.ContainsFunc(first, func(b slice) bool { return a.Ts > b.Ts+b.Dur+100e3 }) {
			t.Fatalf("%+v", first)
		}
	}
}

func doctors(t *testing.T, hosts []*netns.Host, env func(rank int) string) (report string, statuses []int) {
	var all []*process
	torchless, _ := filepath.Abs("testdata/torchless")
	for rank, host := range hosts {
		all = append(all, launch(t, host, []string{"GOCCL_TOKEN=x", fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", len(hosts)),
			fmt.Sprint("MASTER_ADDR=", hosts[0].IPv4), "MASTER_PORT=7000", env(rank)}, command(t), "doctor", "--python", torchless))
	}
	for _, p := range all {
		text, status := p.finish()
		report += text
		statuses = append(statuses, status)
	}
	t.Log(report)
	return strings.Join(strings.Fields(report), " "), statuses
}

func TestDoctorChecksAJob(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 3, Rate: 50e6})
	report, statuses := doctors(t, []*netns.Host{h[0], h[0], h[1]}, func(rank int) string {
		return []string{"GOCCL_COMPRESSION=off", "GOCCL_REPRODUCIBLE=on", "GOCCL_STALL_WARNING=30.0"}[rank]
	})
	wantParts(t, fmt.Sprint(statuses, report), "[0 0 0]", "ok shared memory ranks 0-2: works", "all 3 ranks agree",
		"host0 (rank 0) and host1 (rank 2): a round trip of", "Gbit/s each way")

	report, statuses = doctors(t, h, func(rank int) string { return []string{"GOCCL_TIMOUT=5", "NCCL_ALGO=ring", "GOCCL_TIMEOUT=abc"}[rank] })
	wantParts(t, fmt.Sprint(statuses, report), "[1 1 1]", "PROBLEM settings rank 0: GOCCL_TIMOUT is not a setting", `rank 2: GOCCL_TIMEOUT="abc"`,
		`NCCL_ALGO is "" on ranks 0, 2; "ring" on rank 1 -> Give it one value`, "host1 (rank 1) and host2 (rank 2): a round trip")
}

func TestDoctorNamesHostsBehindFirewalls(t *testing.T) {
	t.Parallel()
	h := simulate(t, netns.Config{Hosts: 2})
	for _, host := range h {
		must(t, host.Block(dataPort, dataPort))
	}
	report, statuses := doctors(t, h, func(int) string { return "GOCCL_PORT_RANGE=20000-20001" })
	wantParts(t, fmt.Sprint(statuses, report), "[1 1]", "PROBLEM job", "rank 1 (host host1", "Open the ports")
}
