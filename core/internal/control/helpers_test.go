package control

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
)

// patience bounds waits for things that must happen. It is no measure of speed.
const patience = 30 * time.Second

var testSettings = config.Settings{InitTimeout: patience, HeartbeatTimeout: time.Minute}

// transcript is a Handler that writes down what it hears.
type transcript struct {
	mu    sync.Mutex
	lines []string
	echo  bool // to standard output
	rank  int
}

func (r *transcript) add(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lines = append(r.lines, fmt.Sprintf(format, args...))
	if r.echo {
		fmt.Printf("%s\n", strings.ReplaceAll(r.lines[len(r.lines)-1], "\n", " "))
	}
}

func (r *transcript) Failed(origin int, err *fault.Error) {
	r.add("failed %d: %v: %s", origin, err.Code, err.Message)
}

func (r *transcript) Gone(rank int, finalStatus []byte) {
	if finalStatus == nil {
		r.add("exited %d.", rank)
	} else {
		r.add("left %d: %s", rank, finalStatus)
	}
}

func (r *transcript) Answer(from int, question []byte) []byte {
	return fmt.Appendf(nil, "%d answers %d: %s", r.rank, from, question)
}

func (r *transcript) read() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.lines)
}

// find returns the index of the first line with all of the parts, or -1.
func (r *transcript) find(parts ...string) int {
	return slices.IndexFunc(r.read(), func(line string) bool { return containsAll(line, parts...) })
}

func (r *transcript) expect(t testing.TB, parts ...string) int {
	t.Helper()
	if !eventually(func() bool { return r.find(parts...) >= 0 }) {
		t.Fatalf("rank %d never heard %q, only %q", r.rank, parts, r.read())
	}
	return r.find(parts...)
}

func (r *transcript) forbid(t testing.TB, part string) {
	t.Helper()
	if r.find(part) >= 0 {
		t.Fatalf("rank %d heard %q: %q", r.rank, part, r.read())
	}
}

func containsAll(text string, parts ...string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}

func eventually(done func() bool) bool {
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// member is a rank in this process.
type member struct {
	*Group
	*transcript
}

// processes stands for n processes: each has its own node and sockets.
func processes(n int) []*process {
	all := make([]*process, n)
	for i := range all {
		all[i] = &process{}
	}
	return all
}

func mustID(t testing.TB, p *process) ID {
	t.Helper()
	id, err := p.newID(testSettings)
	if err != nil {
		t.Fatal(err)
	}
	return id
}

func params(rank, size int) Params {
	return Params{
		Rank: rank, Size: size, PeerInfo: fmt.Appendf(nil, "peer info %d", rank), Release: "1.0", Settings: testSettings,
		Handler: &transcript{rank: rank},
	}
}

// form makes a communicator with a rank in each of the processes.
func form(t testing.TB, homes ...*process) []member {
	t.Helper()
	return formWith(t, mustID(t, homes[0]), homes...)
}

func formWith(t testing.TB, id ID, homes ...*process) []member {
	t.Helper()
	members := make([]member, len(homes))
	each(len(homes), func(rank int) {
		p, heard := params(rank, len(homes)), &transcript{rank: rank}
		p.Handler = heard
		g, err := homes[rank].join(context.Background(), id, p)
		if err != nil {
			t.Errorf("rank %d: %v", rank, err)
		}
		members[rank] = member{g, heard}
	})
	if t.Failed() {
		t.FailNow()
	}
	return members
}

func each(n int, f func(i int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { f(i) })
	}
	all.Wait()
}

func leaveAll(members []member) {
	each(len(members), func(rank int) { members[rank].Leave([]byte("bye")) })
}

func descriptors(t testing.TB) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		t.Fatal(err)
	}
	return len(entries)
}

// noLeaks fails the test if it ends with more goroutines or descriptors than it has now.
func noLeaks(t testing.TB) {
	t.Helper()
	descriptors(t) // the first file opened starts the runtime's poller
	goroutines, files := runtime.NumGoroutine(), descriptors(t)
	t.Cleanup(func() {
		restored := func() bool { return runtime.NumGoroutine() <= goroutines && descriptors(t) <= files }
		if !t.Failed() && !eventually(restored) {
			stacks := make([]byte, 1<<16)
			t.Errorf("goroutines went from %d to %d, descriptors from %d to %d\n%s",
				goroutines, runtime.NumGoroutine(), files, descriptors(t), stacks[:runtime.Stack(stacks, true)])
		}
	})
}

// inspect runs f under the lock of p's node.
func inspect(p *process, f func(n *node)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, n := range p.nodes {
		n.locked(func() { f(n) })
	}
}

// abandon forgets every rendezvous that p still serves.
func abandon(p *process) {
	inspect(p, func(n *node) {
		for _, j := range n.jobs {
			n.forget(j)
		}
	})
}

func (p *process) join(ctx context.Context, id ID, params Params) (*Group, error) {
	m, err := id.Open(ctx, params.Rank, params.Settings)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	return p.joinAt(ctx, m, params)
}
