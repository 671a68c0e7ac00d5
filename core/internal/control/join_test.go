package control

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pkg/errors"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/handshake"
	"goccl/internal/netif"
)

func wantError(t *testing.T, err error, code fault.Code, parts ...string) {
	t.Helper()
	if !errors.Is(err, code) || !containsAll(err.Error(), parts...) {
		t.Errorf("got %v; want %q with %q", err, code, parts)
	}
}

func awaitClaims(t *testing.T, host *process, id ID, count int) {
	t.Helper()
	if !eventually(func() (there bool) {
		inspect(host, func(n *node) { there = n.jobs[id.random().Name()].rendezvous.present == count })
		return there
	}) {
		t.Errorf("%d ranks never came", count)
	}
}

func TestRanksThatDisagree(t *testing.T) {
	newer := params(1, 3)
	newer.Release = "2.0"
	for name, c := range map[string]struct {
		early, late []Params
		parts       []string
	}{
		"rank": {
			[]Params{params(1, 3), params(1, 3)}, []Params{params(0, 3), params(2, 3)},
			[]string{"rank 1 is claimed twice", "pid"},
		},
		"size": {
			[]Params{params(0, 2), params(1, 3)}, []Params{params(2, 3)},
			[]string{"rank 0 (", "size 2", "rank 1 (", "size 3"},
		},
		"version": {
			[]Params{params(0, 3), newer}, []Params{params(2, 3)},
			[]string{"rank 0 (", "version 1.0", "rank 1 (", "version 2.0"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			noLeaks(t)
			id := mustID(t, &process{})
			for _, wave := range [][]Params{c.early, c.late} {
				each(len(wave), func(i int) {
					_, err := new(process).join(t.Context(), id, wave[i])
					wantError(t, err, fault.Mismatch, c.parts...)
				})
			}
		})
	}
}

func TestARankNeverStarts(t *testing.T) {
	noLeaks(t)
	host := &process{}
	id := mustID(t, host)
	each(3, func(i int) {
		p := params([]int{0, 1, 3}[i], 4)
		if i == 2 { // one rank's timeout ends the wait for all
			awaitClaims(t, host, id, 2)
			p.Settings.InitTimeout = 500 * time.Millisecond
		}
		_, err := new(process).join(t.Context(), id, p)
		wantError(t, err, fault.Timeout, ": rank 2 did not join within 0.5s")
	})
	_, err := new(process).join(t.Context(), id, params(2, 4))
	wantError(t, err, fault.Timeout, "rank 2 did not join")
}

// polled is a Context that tells of its end only through Err. The race detector reports a call from elsewhere.
type polled struct {
	context.Context
	calls int
	over  chan struct{}
}

func (p *polled) Err() error {
	p.calls++
	select {
	case <-p.over:
		return context.Canceled
	default:
		return nil
	}
}

func TestGivingUp(t *testing.T) {
	noLeaks(t)
	host, ctx := &process{}, &polled{Context: context.Background(), over: make(chan struct{})}
	id, err := host.newID(testSettings)
	if err != nil {
		t.Fatal(err)
	}
	each(3, func(rank int) {
		switch rank {
		case 0:
			_, err := host.join(t.Context(), id, params(0, 3))
			wantError(t, err, fault.RankLost, "rank 1 (", "gave up")
		case 1:
			_, err := new(process).join(ctx, id, params(1, 3))
			wantError(t, err, fault.Aborted)
			if !errors.Is(err, context.Canceled) || ctx.calls == 0 {
				t.Errorf("the cause is lost: %v", err)
			}
		default:
			awaitClaims(t, host, id, 2)
			close(ctx.over)
		}
	})
	abandon(host)
}

func TestAFailedRendezvousIsForgotten(t *testing.T) {
	noLeaks(t)
	p := params(0, 2)
	p.Settings.InitTimeout = 50 * time.Millisecond
	host := &process{}
	id, err := host.newID(p.Settings)
	if err != nil {
		t.Fatal(err)
	}
	p.Settings.InitTimeout = 500 * time.Millisecond
	_, err = host.join(t.Context(), id, p)
	wantError(t, err, fault.Timeout, "rank 1")
}

func TestAnIDServesOnce(t *testing.T) {
	noLeaks(t)
	homes := processes(2)
	anchor := form(t, homes[0])
	id := mustID(t, homes[0])
	members := formWith(t, id, homes...)
	_, err := new(process).join(t.Context(), id, params(1, 2))
	wantError(t, err, fault.Mismatch, "rank 1 is claimed twice")
	leaveAll(members)
	_, err = new(process).join(t.Context(), id, params(1, 2))
	wantError(t, err, fault.InvalidUsage, "used already")
	leaveAll(anchor)
	_, err = new(process).join(t.Context(), id, params(1, 2))
	wantError(t, err, fault.RankLost, "nothing serves the unique id")
}

func TestTheMakerOfAnIDNeedNotJoin(t *testing.T) {
	noLeaks(t)
	maker := &process{}
	members := formWith(t, mustID(t, maker), processes(3)...)
	select {
	case <-maker.nodes[options{}].stopped:
	case <-time.After(patience):
		t.Error("the maker still serves")
	}
	members[1].Fail(fault.New(fault.Aborted, "stop"))
	members[2].expect(t, "failed 1")
	leaveAll(members)
}

func TestUnusedIDsAreBounded(t *testing.T) {
	noLeaks(t)
	maker := &process{}
	oldest, second := mustID(t, maker), mustID(t, maker)
	for range maxUnusedIDs - 1 {
		mustID(t, maker)
	}
	_, err := new(process).join(t.Context(), oldest, params(0, 1))
	wantError(t, err, fault.InvalidUsage)
	leaveAll(formWith(t, second, &process{}))
	abandon(maker)
}

func TestBadArguments(t *testing.T) {
	noLeaks(t)
	id := makeID(plainVersion, handshake.Secret{1}, endpoint{})
	large, future, damaged := params(0, 1), id, id
	large.PeerInfo = make([]byte, MaxPeerInfo+1)
	future[versionAt] = 9
	damaged[secretAt+9]++
	for want, c := range map[string]struct {
		id ID
		p  Params
	}{
		"not 65537": {id, params(0, MaxRanks+1)}, "ranks, not 0": {id, params(0, 0)}, "rank 2 is": {id, params(2, 2)},
		"rank -1": {id, params(-1, 2)}, "not 1025": {id, large}, "not made by goccl": {ID{}, params(0, 1)},
		"format 9": {future, params(0, 1)}, "damaged": {damaged, params(0, 1)},
	} {
		_, err := thisProcess.join(t.Context(), c.id, c.p)
		wantError(t, err, fault.InvalidArgument, want)
	}
}

func TestAnIDKeepsTheAddressesThatFit(t *testing.T) {
	var ips []netip.Addr
	const offered = "192.0.2.1 2001:db8::1 192.0.2.2 2001:db8::2 2001:db8::3 2001:db8::4 192.0.2.3"
	for text := range strings.FieldsSeq(offered) {
		ips = append(ips, netip.MustParseAddr(text))
	}
	at := endpoint{node: nodeID{1}, Address: netif.MakeAddress(netif.NetworkID{2}, 4321, ips...)}
	id := makeID(plainVersion, handshake.Secret{3}, at)
	got := id.endpoint()
	if id.Check() != nil || id.random() != (handshake.Secret{3}) || !slices.Equal(got.IPs(), ips[:5]) {
		t.Errorf("got %+v", got)
	}
	if routes := got.routes(at.Address); len(routes) != 1 || routes[0].network != "unix" {
		t.Errorf("a peer on this host is reached by %v", routes)
	}
	if routes := got.routes(netif.Address{}); routes[1].network != "tcp" || routes[1].address != "[2001:db8::1]:4321" {
		t.Errorf("a peer on another host is reached by %v", routes)
	}
}

func TestRosterOfTheLargestCommunicator(t *testing.T) {
	var r roster
	claims := make([]*wire.Claim, MaxRanks)
	for i, rank := range rand.New(rand.NewPCG(1, 2)).Perm(MaxRanks) {
		claims[i] = &wire.Claim{Protocol: protocol, Rank: uint32(rank), Size: MaxRanks}
		claims[i].Member = &wire.Member{Pid: int64(rank)}
		if r.outcome != nil || r.admit(claims[i]) != nil {
			t.Fatalf("decided after %d claims", i)
		}
	}
	for rank, m := range r.outcome.GetMembers() {
		if m.GetPid() != int64(rank) {
			t.Fatalf("memberEntry %d has %v", rank, m)
		}
	}
	if r.admit(claims[0]).GetFailure() == nil {
		t.Error("a second claim got the table")
	}
	for _, c := range append(claims, claims[0]) {
		if r.served() {
			t.Fatal("served while a rank still waits")
		}
		r.hangUp(c)
	}
	if !r.served() || !r.succeeded() {
		t.Errorf("ended with %v", r.outcome.GetFailure())
	}
}

func TestRosterMessages(t *testing.T) {
	var crowd, future roster
	claim := &wire.Claim{Protocol: protocol, Rank: 1, Size: 100, TimeoutNs: int64(300 * time.Second)}
	crowd.admit(claim)
	crowd.expire(claim)
	wantError(t, crowd.outcome.GetFailure().Decode(), fault.Timeout,
		"rank 0, rank 2, ", "rank 16 and 83 more did not join within 300s (1 of 100 ranks did)")
	future.admit(&wire.Claim{Protocol: 99, Size: 1})
	wantError(t, future.outcome.GetFailure().Decode(), fault.Mismatch, fmt.Sprint("protocol ", protocol), "protocol 99")
}

func TestAwaitSpendsItsBudgetButNotOnASuspension(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, budget, calls := time.Now(), 300*time.Second, 0
		err := new(node).await(t.Context(), &condition{}, &budget, func() bool {
			calls++
			if calls == 5 {
				time.Sleep(time.Hour)
			}
			return false
		})
		waited := time.Since(start) - time.Hour
		if !errors.Is(err, errExpired) || waited.Round(time.Second) != 300*time.Second {
			t.Errorf("%v after %v", err, waited)
		}
	})
}
