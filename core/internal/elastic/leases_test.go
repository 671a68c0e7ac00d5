package elastic

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"goccl/core/internal/control/wire"
)

const (
	yes, no, later = wire.LeaseAnswer_GRANTED, wire.LeaseAnswer_DENIED, wire.LeaseAnswer_UNDECIDED
	minority       = true
)

func TestWhoGetsTheLease(t *testing.T) {
	type claim struct {
		after    time.Duration
		worker   uint64
		lineage  string
		minority bool
		want     wire.LeaseAnswer_Decision
	}
	for name, claims := range map[string][]claim{
		"the first side of a split":   {{0, 1, "a", false, yes}, {0, 1, "a b", false, yes}, {0, 2, "a", false, later}, {0, 2, "a c", false, no}},
		"another job, once it lapses": {{0, 1, "a", false, yes}, {leaseFor - 1, 2, "x", false, no}, {2, 2, "x", false, yes}, {0, 1, "a", false, no}},
		"a majority that comes second": {
			{0, 1, "a", false, yes}, {0, 2, "a", false, yes}, {0, 1, "a b", minority, later}, {0, 2, "a c", false, yes}, {0, 1, "a b", minority, no},
		},
		"a minority, if the rest are silent": {{0, 2, "a", false, yes}, {heardWithin, 1, "a", false, yes}, {0, 1, "a b", minority, yes}},
		"a minority, if the rest only renew": {
			{0, 2, "a", false, yes}, {0, 1, "a b", minority, later}, {heardWithin, 2, "a", false, yes}, {0, 1, "a b", minority, yes},
		},
		"a minority, when a new server has heard no other": {{0, 1, "a b", minority, later}, {heardWithin, 1, "a b", minority, yes}},
	} {
		synctest.Test(t, func(t *testing.T) {
			leases := NewLeases()
			for i, c := range claims {
				time.Sleep(c.after)
				request := &wire.LeaseRequest{Kind: wire.LeaseRequest_CLAIM, Worker: c.worker, Lineage: strings.Fields(c.lineage), Minority: c.minority}
				if got := leases.Answer(t.Context(), request).GetDecision(); got != c.want {
					t.Errorf("%s: claim %d is %v, want %v", name, i, got, c.want)
				}
			}
		})
	}
}

func TestANewServerLetsARunningJobComeBeforeAnApplicant(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		leases := NewLeases()
		join := &wire.LeaseRequest{Kind: wire.LeaseRequest_JOIN, Worker: 2, Terms: []byte("goccl 1\nshards=4")}
		if answer := leases.Answer(t.Context(), join); answer.GetInvitation() != nil {
			t.Fatal("the newcomer may start the job")
		}
		claim := &wire.LeaseRequest{Kind: wire.LeaseRequest_CLAIM, Worker: 1, Lineage: []string{"a"}}
		if !leases.Answer(t.Context(), claim).GetWantsTerms() {
			t.Fatal("the server does not ask for the terms")
		}
		claim.Terms = []byte("goccl 2\nshards=4")
		leases.Answer(t.Context(), claim)
		if got := string(leases.Answer(t.Context(), join).GetRefusal()); got != `it has "goccl 1" where the job has "goccl 2"` {
			t.Error(got)
		}
	})
}
