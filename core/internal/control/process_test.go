package control

import (
	"bufio"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"goccl/core/internal/fault"
)

const childVariable = "CONTROL_TEST_CHILD"

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		obey(os.Stdin)
		os.Exit(0)
	}
	os.Exit(m.Run())
}

// obey makes this process a rank that follows commands, one a line, and prints what it hears.
func obey(commands io.Reader) {
	var g *Group
	heard, settings := &transcript{echo: true}, testSettings
	for lines := bufio.NewScanner(commands); lines.Scan(); {
		for command := range strings.SplitSeq(lines.Text(), ";") {
			switch words := strings.Fields(command); words[0] {
			case "heartbeat":
				settings.HeartbeatTimeout, _ = time.ParseDuration(words[1])
			case "id":
				id, err := NewID(settings)
				heard.add("id %x %v", id[:], err)
			case "join":
				id, _ := hex.DecodeString(words[1])
				rank, _ := strconv.Atoi(words[2])
				size, _ := strconv.Atoi(words[3])
				p := params(rank, size)
				p.Handler, p.Settings = heard, settings
				var err error
				g, err = thisProcess.join(context.Background(), ID(id), p)
				heard.add("joined: %v", err)
			case "ask":
				rank, _ := strconv.Atoi(words[1])
				_, err := g.Ask(context.Background(), rank, nil)
				heard.add("asked %d: %v", rank, err)
			case "fail":
				g.Fail(fault.New(fault.Aborted, "first cause"))
				g.Flush()
			case "leave":
				g.Leave([]byte("bye"))
				heard.add("done leaving")
			case "exit":
				_ = syscall.Kill(os.Getpid(), syscall.SIGKILL) // the race detector would delay os.Exit
			}
		}
	}
}

type child struct {
	*transcript
	cmd   *exec.Cmd
	input io.Writer
	ended chan struct{}
}

func startChild(t testing.TB, rank int) *child {
	t.Helper()
	var stderr strings.Builder
	c := &child{transcript: &transcript{rank: rank}, cmd: exec.Command(os.Args[0]), ended: make(chan struct{})}
	c.cmd.Env = append(os.Environ(), childVariable+"=1", "GRPC_GO_LOG_SEVERITY_LEVEL=info")
	c.cmd.Stderr = &stderr
	c.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	c.input, _ = c.cmd.StdinPipe()
	output, _ := c.cmd.StdoutPipe()
	if err := c.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		defer close(c.ended)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			c.add("%s", lines.Text())
		}
		_ = c.cmd.Wait()
	}()
	t.Cleanup(func() {
		c.signal(syscall.SIGKILL)
		<-c.ended
		if stderr.Len() > 0 {
			t.Errorf("rank %d wrote to stderr:\n%s", rank, &stderr)
		}
	})
	return c
}

func (c *child) tell(format string, args ...any) { _, _ = fmt.Fprintf(c.input, format+"\n", args...) }
func (c *child) signal(s syscall.Signal)         { _ = c.cmd.Process.Signal(s) }

// stop returns once every thread of c has stopped.
func (c *child) stop(t *testing.T) {
	t.Helper()
	c.signal(syscall.SIGSTOP)
	if _, err := syscall.Wait4(c.cmd.Process.Pid, nil, syscall.WUNTRACED, nil); err != nil {
		t.Fatal(err)
	}
}

// startJob has rank 0 make the id. Each rank runs before, joins, and runs after.
func startJob(t testing.TB, size int, before, after string) []*child {
	t.Helper()
	ranks := make([]*child, size)
	for rank := range ranks {
		ranks[rank] = startChild(t, rank)
	}
	ranks[0].tell("id")
	line := ranks[0].expect(t, "id ")
	id := strings.Fields(ranks[0].read()[line])[1]
	for rank, c := range ranks {
		c.tell("%sjoin %s %d %d%s", before, id, rank, size, after)
	}
	for _, c := range ranks {
		c.expect(t, "joined: <nil>")
	}
	return ranks
}

func TestKilledRanksAreNamed(t *testing.T) {
	ranks := startJob(t, 12, "", "")
	alive := slices.Clone(ranks)
	// The second wave takes all of rank 6's neighbours.
	for _, wave := range [][]int{{0}, {2, 4, 5, 7, 8, 10}, {1, 3, 9}} {
		for _, rank := range wave {
			ranks[rank].signal(syscall.SIGKILL)
		}
		alive = slices.DeleteFunc(alive, func(c *child) bool { return slices.Contains(wave, c.rank) })
		for _, c := range alive {
			for _, rank := range wave {
				c.expect(t, fmt.Sprintf("exited %d.", rank))
			}
		}
	}
	ranks[6].tell("fail")
	ranks[11].expect(t, "failed 6")
	if heard := ranks[11].read(); len(heard) != 1+10+1 {
		t.Errorf("heard %q", heard)
	}
}

func TestLastWordsComeBeforeTheExit(t *testing.T) {
	ranks := startJob(t, 10, "", "")
	ranks[0].tell("fail;exit")
	ranks[1].tell("leave;exit")
	for _, c := range ranks[2:] {
		if c.expect(t, "failed 0", "first cause") > c.expect(t, "exited 0.") {
			t.Errorf("heard %q", c.read())
		}
		c.expect(t, "left 1: bye")
	}
}

func TestRanksMayExitAsSoonAsTheyHaveJoined(t *testing.T) {
	for range 5 {
		for _, c := range startJob(t, 5, "", ";exit") {
			<-c.ended
			c.forbid(t, "failed")
		}
	}
}

func TestAStoppedRankStillGetsLastWords(t *testing.T) {
	ranks := startJob(t, 5, "", "")
	ranks[2].stop(t)
	for _, rank := range []int{0, 1, 3, 4} {
		ranks[rank].tell("leave;exit")
	}
	for _, rank := range []int{0, 1, 3, 4} {
		<-ranks[rank].ended
	}
	ranks[2].signal(syscall.SIGCONT)
	for _, rank := range []int{0, 1, 3, 4} {
		ranks[2].expect(t, fmt.Sprintf("left %d: bye", rank))
	}
}

func TestAStoppedRankIsUnresponsive(t *testing.T) {
	ranks := startJob(t, 4, "heartbeat 1s;", "")
	ranks[2].stop(t)
	ranks[0].tell("ask 2")
	others := slices.Delete(slices.Clone(ranks), 2, 3)
	for _, c := range others {
		c.expect(t, "failed 2: a rank was lost: rank 2 (host ",
			fmt.Sprintf("pid %d) is unresponsive: no heartbeat for 1s", ranks[2].cmd.Process.Pid))
		c.forbid(t, "exited")
	}
	ranks[0].expect(t, "asked 2", "unresponsive")
	ranks[2].signal(syscall.SIGCONT)
	ranks[2].expect(t, "failed 2")
	ranks[2].signal(syscall.SIGKILL)
	for _, c := range others {
		c.expect(t, "exited 2.")
	}
}

func TestASuspendedJobResumes(t *testing.T) {
	ranks := startJob(t, 3, "heartbeat 1500ms;", "")
	for _, c := range ranks {
		c.stop(t)
	}
	time.Sleep(2 * time.Second)
	for _, c := range ranks {
		c.signal(syscall.SIGCONT)
		time.Sleep(20 * time.Millisecond)
	}
	time.Sleep(2 * time.Second) // idle for longer than the timeout, too
	for rank, c := range ranks {
		c.tell("ask %d", (rank+1)%3)
		c.expect(t, "asked", "<nil>")
		c.forbid(t, "failed")
	}
}

func TestDeathsDuringRendezvous(t *testing.T) {
	noLeaks(t)
	host := &process{}
	id := mustID(t, host)
	defer abandon(host)
	ranks := []*child{startChild(t, 0), startChild(t, 1)}
	for rank, c := range ranks {
		c.tell("join %x %d 3", id[:], rank)
	}
	awaitClaims(t, host, id, 2)
	ranks[1].signal(syscall.SIGKILL)
	ranks[0].expect(t, "joined: goccl: rank 1 (", fmt.Sprintf("pid %d) exited", ranks[1].cmd.Process.Pid))
}

func TestARankThatDiesWithItsRendezvousIsNamed(t *testing.T) {
	noLeaks(t)
	maker, p := startChild(t, 0), &process{}
	maker.tell("id")
	maker.expect(t, "id ")
	id, _ := hex.DecodeString(strings.Fields(maker.read()[0])[1])
	maker.tell("join %x 0 3", id)
	v := &joiner{Params: params(1, 3), job: &job{secret: ID(id).random()}, Rendezvous: &Rendezvous{at: ID(id).endpoint()}, budget: patience}
	anchor := form(t, p)
	defer leaveAll(anchor)
	v.node, v.Log = p.nodes[options{}], anchor[0].log
	go func() {
		eventually(func() bool { return strings.HasPrefix(v.maker(), "rank") })
		maker.signal(syscall.SIGKILL)
	}()
	_, err := v.fetchMembers(t.Context())
	wantError(t, err, fault.RankLost, "rank 0 (",
		fmt.Sprintf("pid %d), which made the unique id, exited", maker.cmd.Process.Pid))
}

func TestTheMakerOfTheIDStopsOrDies(t *testing.T) {
	noLeaks(t)
	maker := startChild(t, 0)
	maker.tell("id")
	maker.expect(t, "id ")
	id, _ := hex.DecodeString(strings.Fields(maker.read()[0])[1])
	maker.stop(t)
	hasty := params(1, 2)
	hasty.Settings.InitTimeout = 100 * time.Millisecond
	_, err := new(process).join(t.Context(), ID(id), hasty)
	wantError(t, err, fault.Timeout, "the process that made the unique id did not answer")
	maker.signal(syscall.SIGKILL)
	<-maker.ended
	_, err = new(process).join(t.Context(), ID(id), params(1, 2))
	wantError(t, err, fault.RankLost, "made", "exited")
}

// BenchmarkReportOfAnExit times from kill -9 of rank 0 until the last survivor has said so.
func BenchmarkReportOfAnExit(b *testing.B) {
	for _, size := range []int{2, 8, 40} {
		b.Run(fmt.Sprint(size, " ranks"), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				ranks := startJob(b, size, "", "")
				time.Sleep(100 * time.Millisecond)
				b.StartTimer()
				ranks[0].signal(syscall.SIGKILL)
				for _, c := range ranks[1:] {
					c.expect(b, "exited 0.")
				}
				b.StopTimer()
				for _, c := range ranks {
					c.signal(syscall.SIGKILL)
					<-c.ended
				}
				b.StartTimer()
			}
		})
	}
}
