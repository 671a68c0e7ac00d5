package network_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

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
	fmt.Println("ready")
	for commands := bufio.NewScanner(os.Stdin); commands.Scan(); {
		result, err := obey(c, strings.Fields(commands.Text()))
		if err != nil {
			result = err
		}
		fmt.Println("answer", result)
	}
	return nil
}

func obey(c *core.Comm, words []string) (any, error) {
	ctx := context.Background()
	switch words[0] {
	case "failed":
		return c.FailedRanks(ctx)
	case "failed-without-quorum":
		return c.FailedRanksWithoutQuorum(ctx)
	}
	var excluded []int
	for _, word := range words[1:] {
		rank, _ := strconv.Atoi(word)
		excluded = append(excluded, rank)
	}
	smaller, err := c.Shrink(ctx, excluded, core.Config{})
	if err != nil {
		return nil, err
	}
	count := []int32{1}
	err = smaller.Do(ctx, &core.Call{Kind: core.AllReduce, Send: core.Slice(count), Recv: core.Slice(count)})
	return fmt.Sprint(count[0], " go on"), err
}

// split starts a rank on each of the numbered hosts, cuts host 1 off, and returns the ranks on either side.
func split(t *testing.T, hostOf ...int) (sides [2][]*process) {
	hosts := simulate(t, netns.Config{Hosts: 2})
	var id string
	for rank, host := range hostOf {
		env := []string{fmt.Sprint(survivorVariable, "=", rank, " ", len(hostOf)), "GOCCL_HEARTBEAT_TIMEOUT=3"}
		p := launch(t, hosts[host], env, os.Args[0])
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
	must(t, hosts[1].Cut())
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
