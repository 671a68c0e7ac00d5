package network_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"goccl/internal/netns"
)

// hangTimeout bounds waits for things that must happen. It is no measure of speed.
const hangTimeout = 2 * time.Minute

// simulate makes hosts in namespaces. Where there can be none, the tests of package core cover the same paths on loopback.
func simulate(t testing.TB, c netns.Config) []*netns.Host {
	t.Helper()
	n, err := netns.New(c)
	if errors.Is(err, netns.ErrUnavailable) {
		t.Skip(err)
	}
	must(t, err)
	t.Cleanup(n.Close)
	return n.Hosts
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// job is a script for each rank, and where each runs.
type job struct {
	script
	hosts    []*netns.Host // by rank; nil is this one
	env      []string
	adjust   func(s *script, env *[]string)
	wrappers map[int][]string // commands that start some ranks
}

type process struct {
	*exec.Cmd
	input io.Writer
	lines chan string
	log   lockedBuffer
}

type lockedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(text []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(text)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func launch(t testing.TB, host *netns.Host, env []string, argv ...string) *process {
	t.Helper()
	p := &process{Cmd: exec.Command(argv[0], argv[1:]...), lines: make(chan string, 1000)}
	p.Env, p.Stderr, p.WaitDelay = slices.Concat(os.Environ(), []string{"GORACE=atexit_sleep_ms=0"}, env), &p.log, time.Second
	var err error
	p.input, err = p.StdinPipe()
	must(t, err)
	output, err := p.StdoutPipe()
	must(t, err)
	if host != nil {
		must(t, host.Start(p.Cmd))
	} else {
		must(t, p.Start())
	}
	go func() {
		defer close(p.lines)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			p.lines <- lines.Text()
		}
	}()
	t.Cleanup(func() {
		_ = p.Process.Kill()
		_ = p.Wait()
		if strings.Contains(p.log.String(), "DATA RACE") {
			t.Error(p.log.String())
		}
	})
	return p
}

// expect returns the rest of the next line that begins with word.
func (p *process) expect(t testing.TB, word string) string {
	t.Helper()
	for deadline := time.After(hangTimeout); ; {
		select {
		case line, ok := <-p.lines:
			if rest, found := strings.CutPrefix(line, word); found {
				return strings.TrimSpace(rest)
			}
			if !ok || strings.HasPrefix(line, "error") || strings.HasPrefix(line, "done") {
				t.Fatalf("got %q, want %q\n%s", line, word, &p.log)
			}
		case <-deadline:
			t.Fatalf("no %q\n%s", word, &p.log)
		}
	}
}

type ranks struct {
	all []*process
	id  string
}

// begin starts the ranks, which go on to join.
func (j job) begin(t testing.TB) (r ranks) {
	t.Helper()
	for rank := range max(j.Size, len(j.hosts)) {
		s, env := j.script, slices.Clone(j.env)
		s.Rank, s.Size = rank, max(j.Size, len(j.hosts))
		if j.adjust != nil {
			j.adjust(&s, &env)
		}
		var host *netns.Host
		if j.hosts != nil {
			host = j.hosts[rank]
		}
		text, _ := json.Marshal(s)
		p := launch(t, host, append(env, "GOCCL_TEST_SCRIPT="+string(text)), append(slices.Clip(j.wrappers[rank]), os.Args[0])...)
		r.all = append(r.all, p)
		switch {
		case s.Server != "" || slices.ContainsFunc(env, func(v string) bool { return strings.HasPrefix(v, "NCCL_COMM_ID=") }):
		case rank == 0:
			r.id = p.expect(t, "id")
		default:
			fmt.Fprintln(p.input, r.id)
		}
	}
	return r
}

// ready returns when all ranks have joined, and made a first call.
func (j job) ready(t testing.TB) ranks {
	t.Helper()
	r := j.begin(t)
	for _, p := range r.all {
		p.expect(t, "ready")
	}
	return r
}

func (r ranks) proceed() ranks {
	for _, p := range r.all {
		fmt.Fprintln(p.input, "go")
	}
	return r
}

// result returns the digest of all that the ranks computed, on which they must agree.
func (r ranks) result(t testing.TB) (digest string) {
	t.Helper()
	for rank, p := range r.all {
		if own := p.expect(t, "done"); rank == 0 {
			digest = own
		} else if own != digest {
			t.Fatalf("rank %d has other bits than rank 0", rank)
		}
	}
	return digest
}

// verify checks that the ranks compute the bits that they would on one host.
func (j job) verify(t testing.TB, r ranks) {
	t.Helper()
	got := r.result(t)
	plain := job{script: script{Size: len(r.all), Elements: j.Elements, Rounds: j.Rounds, Marker: j.Marker}}
	if got != plain.ready(t).proceed().result(t) {
		t.Error("the bits differ from one host's")
	}
}

func (j job) run(t testing.TB) ranks {
	t.Helper()
	r := j.ready(t).proceed()
	j.verify(t, r)
	return r
}

func wantParts(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("no %q in: %s", part, text)
		}
	}
}

var short = script{Elements: 300_001, Rounds: 3}
