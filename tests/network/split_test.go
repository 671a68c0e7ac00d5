package network_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"goccl/core"
	"goccl/internal/netns"
)

// survivorVariable makes this program a rank that obeys recovery commands. It holds the rank and the size.
const survivorVariable = "GOCCL_TEST_SURVIVOR"

func init() {
	var s script
	if _, err := fmt.Sscan(os.Getenv(survivorVariable), &s.Rank, &s.Size); err != nil {
		return
	}
	if err := survive(&s); err != nil {
		fmt.Println("error", err)
	}
	os.Exit(0)
}

func survive(s *script) error {
	id, err := s.id()
	if err != nil {
		return err
	}
	c, err := core.Init(context.Background(), id, s.Rank, s.Size, core.Config{})
	if err != nil {
		return err
	}
	if err := c.Do(context.Background(), &core.Call{Kind: core.Barrier}); err != nil {
		return err
	}
	self := &survivor{comm: c, all: []*core.Comm{c}}
	fmt.Println("ready")
	for commands := bufio.NewScanner(os.Stdin); commands.Scan(); {
		result, err := self.execute(strings.Fields(commands.Text()))
		if err != nil {
			result = err
		}
		fmt.Println("answer", result)
	}
	return nil
}

type survivor struct {
	comm *core.Comm // the one that commands are about
	all  []*core.Comm
}

func (s *survivor) execute(words []string) (any, error) {
	ctx, c := context.Background(), s.comm
	var listed []int
	for _, word := range words[1:] {
		rank, _ := strconv.Atoi(word)
		listed = append(listed, rank)
	}
	switch words[0] {
	case "subgroup":
		part, err := c.Subgroup(ctx, listed, core.Config{})
		s.comm = part
		return "made", err
	case "destroy":
		for _, comm := range s.all {
			comm.Abort()
			_ = comm.Destroy() // the abort is its error
		}
		return "destroyed", nil
	case "failed":
		return c.FailedRanks(ctx)
	case "failed-without-quorum":
		return c.FailedRanksWithoutQuorum(ctx)
	}
	smaller, err := c.Shrink(ctx, listed, core.Config{})
	if err != nil {
		return nil, err
	}
	s.all = append(s.all, smaller)
	count := []int32{1}
	err = smaller.Do(ctx, &core.Call{Kind: core.AllReduce, Send: core.Slice(count), Recv: core.Slice(count)})
	return fmt.Sprint(count[0], " go on"), err
}

// split starts a rank on each of the numbered hosts, cuts host 1 off, and returns the ranks on either side.
func split(t *testing.T, hostOf ...int) (sides [2][]*process) {
	hosts := simulate(t, netns.Config{Hosts: 2})
	sides = survivors(t, hosts, hostOf...)
	must(t, hosts[1].Cut())
	return sides
}

// survivors starts a rank on each of the numbered hosts, which are 0 and 1, and returns the ranks on each.
func survivors(t *testing.T, hosts []*netns.Host, hostOf ...int) [2][]*process {
	return survivorsWith(t, hosts, [2][]string{}, hostOf...)
}

// survivorsWith also takes the settings of each host.
func survivorsWith(t *testing.T, hosts []*netns.Host, settings [2][]string, hostOf ...int) (sides [2][]*process) {
	var id string
	for rank, host := range hostOf {
		env := []string{fmt.Sprint(survivorVariable, "=", rank, " ", len(hostOf)), "GOCCL_HEARTBEAT_TIMEOUT=3"}
		p := launch(t, hosts[host], append(env, settings[host]...), os.Args[0])
		if rank == 0 {
			id = p.expect(t, "id")
		} else {
			fmt.Fprintln(p.input, id)
		}
		sides[host] = append(sides[host], p)
	}
	for _, p := range append(sides[0], sides[1]...) {
		p.expect(t, "ready")
	}
	return sides
}

func tellAll(side []*process, command string) {
	for _, p := range side {
		fmt.Fprintln(p.input, command)
	}
}

func wantAnswers(t *testing.T, side []*process, parts ...string) {
	t.Helper()
	for _, p := range side {
		wantParts(t, p.expect(t, "answer"), parts...)
	}
}

func TestAfterAnEvenSplitTheHalfWithTheLowestRankGoesOn(t *testing.T) {
	t.Parallel()
	sides := split(t, 0, 1, 1, 0)
	tellAll(append(sides[0], sides[1]...), "failed")
	wantAnswers(t, sides[0], "[1 2]")
	wantAnswers(t, sides[1], "majority", "2 of the 4", "rank 0 (host host0")
	tellAll(sides[0], "shrink 1 2")
	wantAnswers(t, sides[0], "2 go on")
	tellAll(sides[1], "shrink 0 3")
	wantAnswers(t, sides[1], "majority")

	tellAll(sides[1], "failed-without-quorum")
	wantAnswers(t, sides[1], "[0 3]")
	tellAll(sides[1], "shrink 0 3")
	wantAnswers(t, sides[1], "2 go on")
}

// The ranks shrink before any heartbeat has been missed, as a program does that has its own way to find lost ranks.
func TestAMinorityCannotShrinkWithAListOfItsOwn(t *testing.T) {
	t.Parallel()
	sides := split(t, 1, 0, 0)
	tellAll(sides[0], "shrink 0")
	tellAll(sides[1], "shrink 1 2")
	wantAnswers(t, sides[0], "2 go on")
	wantAnswers(t, sides[1], "majority", "1 of the 3")
}

// The majority closes its ports or exits, so once the link is back its host refuses connections, as if it had never gone on.
func TestAMinorityStaysOneAfterTheSplitHeals(t *testing.T) {
	t.Parallel()
	for _, stopped := range []bool{false, true} {
		for _, exits := range []bool{false, true} {
			t.Run(fmt.Sprint("stopped ", stopped, ", majority exits ", exits), func(t *testing.T) {
				t.Parallel()
				hosts := simulate(t, netns.Config{Hosts: 2})
				sides := survivors(t, hosts, 0, 0, 1)
				lone := sides[1][0].Process
				if stopped { // it never notices the split
					must(t, lone.Signal(syscall.SIGSTOP))
				}
				must(t, hosts[1].Cut())
				tellAll(sides[0], "failed")
				wantAnswers(t, sides[0], "[2]")
				tellAll(sides[0], "shrink 2")
				wantAnswers(t, sides[0], "2 go on")
				if exits {
					kill(t, sides[0])
				} else {
					tellAll(sides[0], "destroy")
					wantAnswers(t, sides[0], "destroyed")
				}
				must(t, hosts[1].Restore())
				must(t, lone.Signal(syscall.SIGCONT))
				if !stopped { // it has given up on the others, and would answer before TCP has tried them again
					time.Sleep(5 * time.Second)
				}
				// If the majority's last messages have got through, the rank has learned that it was given up on.
				for _, step := range [][2]string{{"failed", "2]"}, {"shrink 0 1", "cannot meet"}} {
					tellAll(sides[1], step[0])
					answer := sides[1][0].expect(t, "answer")
					if !strings.Contains(answer, "majority") && !strings.Contains(answer, step[1]) {
						t.Errorf("%s: %s", step[0], answer)
					}
				}
			})
		}
	}
}

func kill(t *testing.T, ranks []*process) {
	for _, p := range ranks {
		must(t, p.Process.Kill())
	}
	for _, p := range ranks {
		_ = p.Wait() // it was killed
	}
}

// reject makes the answer to all that one host sends to another a TCP reset, as a firewall's reject rule does. The spare host
// gets the traffic, and has no socket for it.
func reject(t *testing.T, from, to, spare *netns.Host) {
	ip := func(host *netns.Host, command ...any) []string {
		output, err := host.Output("ip", strings.Fields(fmt.Sprintln(append(command, "dev", netns.Interface)...))...)
		must(t, err)
		return strings.Fields(output)
	}
	mac := func(host *netns.Host) string { return ip(host, "-brief link show")[2] }
	ip(spare, "neighbour replace", from.IPv4, "lladdr", mac(from))
	ip(spare, "address add", to.IPv4.String()+"/32")
	ip(from, "neighbour replace", to.IPv4, "lladdr", mac(spare))
}

func TestAFirewallThatResetsConnectionsIsASplit(t *testing.T) {
	t.Parallel()
	hosts := simulate(t, netns.Config{Hosts: 4, NoIPv6: true})
	sides := survivors(t, hosts, 0, 0, 1)
	reject(t, hosts[0], hosts[1], hosts[2])
	reject(t, hosts[1], hosts[0], hosts[3])
	tellAll(append(sides[0], sides[1]...), "failed")
	wantAnswers(t, sides[0], "[2]")
	wantAnswers(t, sides[1], "majority", "1 of the 3")
	tellAll(sides[0], "shrink 2")
	tellAll(sides[1], "shrink 0 1")
	wantAnswers(t, sides[0], "2 go on")
	wantAnswers(t, sides[1], "majority")
}

// The victims are stopped first, so they die with unread questions, and their links end in a reset.
func TestRanksThatAreKilledOnAnotherHostCountForNeitherSide(t *testing.T) {
	for _, encrypt := range []string{"0", "1"} {
		t.Run("GOCCL_TLS="+encrypt, func(t *testing.T) {
			t.Setenv("GOCCL_TLS", encrypt)
			sides := survivors(t, simulate(t, netns.Config{Hosts: 2}), 0, 0, 1, 0)
			for _, p := range sides[0] {
				must(t, p.Process.Signal(syscall.SIGSTOP))
			}
			tellAll(sides[1], "failed")
			time.Sleep(100 * time.Millisecond)
			kill(t, sides[0])
			wantAnswers(t, sides[1], "[0 1 3]")
			tellAll(sides[1], "shrink 0 1 3")
			wantAnswers(t, sides[1], "1 go on")
		})
	}
}

// The survivor cannot tell the rank's exit from that of a program that forwards the port, after which the rank would go on.
func TestAnExitBehindAForwardedPortCountsAsSilence(t *testing.T) {
	t.Parallel()
	hosts := simulate(t, netns.Config{Hosts: 2, NAT: []netns.NAT{{Host: 0, PublicPort: 29600, Port: 29600}, {Host: 1}}})
	sides := survivorsWith(t, hosts, [2][]string{{fmt.Sprintf("GOCCL_ADVERTISE=%v:29600", hosts[0].Public)}}, 0, 1)
	kill(t, sides[0])
	tellAll(sides[1], "failed")
	wantAnswers(t, sides[1], "majority", "1 of the 2")
}

// Each side has the lowest rank of one of the two subgroups.
func TestOnlyTheJobsMajorityGoesOnInASubgroup(t *testing.T) {
	t.Parallel()
	hosts := simulate(t, netns.Config{Hosts: 2})
	sides := survivors(t, hosts, 0, 1, 0, 1)
	tellAll([]*process{sides[0][0], sides[1][1]}, "subgroup 0 3")
	tellAll([]*process{sides[1][0], sides[0][1]}, "subgroup 1 2")
	wantAnswers(t, append(sides[0], sides[1]...), "made")
	must(t, hosts[1].Cut())
	winner, loser := sides[0][:1], sides[1][:1]
	tellAll([]*process{winner[0], loser[0]}, "failed")
	wantAnswers(t, winner, "[1]")
	wantAnswers(t, loser, "majority", "2 of the 4", "job rank 0")
	tellAll([]*process{winner[0], loser[0]}, "shrink 1")
	wantAnswers(t, winner, "1 go on")
	wantAnswers(t, loser, "majority")
}
