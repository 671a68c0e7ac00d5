package control

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
)

// protocol changes whenever control.proto's meaning does.
const protocol = 5

// roster decides a rendezvous. It has no socket, clock or lock.
type roster struct {
	first   *wire.Claim
	claims  map[uint32]*wire.Claim // the first for each rank
	setters map[string]*wire.Claim // the first to have each of the launcher's variables
	size    int                    // the largest claimed
	present int                    // claimants that have not hung up
	outcome *wire.Outcome          // nil until decided, then fixed
}

// admit enters a claim, for which hangUp must follow. It returns an outcome if there is one for this claim alone.
func (r *roster) admit(c *wire.Claim) *wire.Outcome {
	if r.first == nil {
		r.first, r.claims, r.setters = c, map[uint32]*wire.Claim{}, map[string]*wire.Claim{}
	}
	r.present++
	if earlier := r.claims[c.GetRank()]; sameJoiner(earlier, c) {
		if c.GetAttempt() > earlier.GetAttempt() {
			r.claims[c.GetRank()] = c
		}
		return nil
	}
	conflict := r.conflict(c)
	if conflict != nil && r.succeeded() {
		return refusal(conflict)
	}
	for name := range c.GetLaunch() {
		if r.setters[name] == nil {
			r.setters[name] = c
		}
	}
	r.size = max(r.size, int(c.GetSize()))
	if r.claims[c.GetRank()] == nil {
		r.claims[c.GetRank()] = c
	}
	if conflict != nil {
		r.fail(conflict)
	} else if r.outcome == nil && len(r.claims) == r.size {
		r.outcome = &wire.Outcome{Members: make([]*wire.Member, r.size)}
		for rank, claim := range r.claims {
			r.outcome.Members[rank] = claim.GetMember()
		}
	}
	return nil
}

// sameJoiner reports whether one rank sent both claims, over different connections.
func sameJoiner(a, b *wire.Claim) bool {
	return a != nil && a.GetJoiner() == b.GetJoiner() && a.GetAttempt() != b.GetAttempt()
}

func (r *roster) conflict(c *wire.Claim) *fault.Error {
	if err := r.otherJob(c); err != nil {
		return err
	}
	first := r.first
	switch rival := r.claims[c.GetRank()]; {
	case c.GetProtocol() != first.GetProtocol() || c.GetRelease() != first.GetRelease():
		return fault.New(fault.Mismatch, "ranks run versions of goccl that cannot talk\n"+
			"  %s: version %s, protocol %d\n  %s: version %s, protocol %d\nInstall one version for every rank.",
			claimant(first), first.GetRelease(), first.GetProtocol(), claimant(c), c.GetRelease(), c.GetProtocol())
	case c.GetProtocol() != protocol:
		return fault.New(fault.Mismatch, "processes run versions of goccl that cannot talk\n"+
			"  the one that made the unique id: protocol %d\n  %s: version %s, protocol %d\n"+
			"Install one version for all of them.", protocol, claimant(c), c.GetRelease(), c.GetProtocol())
	case c.GetSize() != first.GetSize():
		return fault.New(fault.Mismatch, "ranks disagree on the communicator's size\n"+
			"  %s: size %d\n  %s: size %d\nGive every rank the same size.",
			claimant(first), first.GetSize(), claimant(c), c.GetSize())
	case rival != nil:
		return claimedTwice(claimant(rival), c)
	}
	return nil
}

// otherJob returns an error if c's launcher shows that it belongs to another job than an earlier claim.
func (r *roster) otherJob(c *wire.Claim) *fault.Error {
	for _, name := range slices.Sorted(maps.Keys(c.GetLaunch())) {
		earlier := r.setters[name]
		if earlier != nil && earlier.GetLaunch()[name] != c.GetLaunch()[name] {
			return fault.New(fault.Mismatch, "ranks of two jobs have met at one address\n  %s: %s=%s\n  %s: %s=%s\n"+
				"Give each job its own NCCL_COMM_ID or MASTER_PORT. If they are meant to be one job, unset %s.",
				claimant(earlier), name, earlier.GetLaunch()[name], claimant(c), name, c.GetLaunch()[name], name)
		}
	}
	return nil
}

func claimedTwice(holder string, c *wire.Claim) *fault.Error {
	return fault.New(fault.Mismatch, "rank %d is claimed twice\n  %s\n  %s\n"+
		"Give each process its own rank, and each communicator its own unique id.", c.GetRank(), holder, claimant(c))
}

// expire says that c's init timeout has passed.
func (r *roster) expire(c *wire.Claim) {
	const shown = 16
	var names []string
	for rank := 0; rank < r.size && len(names) < shown; rank++ {
		if r.claims[uint32(rank)] == nil {
			names = append(names, "rank "+strconv.Itoa(rank))
		}
	}
	list := strings.Join(names, ", ")
	if more := r.size - len(r.claims) - len(names); more > 0 {
		list += fmt.Sprintf(" and %d more", more)
	}
	if r.outcome == nil {
		r.outcome = refusal(fault.New(fault.Timeout, "%s did not join within %s (%d of %d ranks did).",
			list, seconds(time.Duration(c.GetTimeoutNs())), len(r.claims), r.size))
		r.outcome.RanksMissing = true
	}
}

func (r *roster) withdraw(who string) {
	r.fail(fault.New(fault.RankLost, "%s gave up while waiting for the other ranks to join", who))
}

// disconnect says that the connection which brought c has broken. Until hangUp follows, c's rank can be claimed anew, and the
// roster is not complete without that.
func (r *roster) disconnect(c *wire.Claim) {
	if r.outcome == nil && r.claims[c.GetRank()] == c {
		delete(r.claims, c.GetRank())
	}
}

// hangUp says that nothing more will come over the connection which brought c.
func (r *roster) hangUp(c *wire.Claim) {
	r.present--
	if holder := r.claims[c.GetRank()]; holder != nil && holder != c { // the rank has connected again
		return
	}
	r.claims[c.GetRank()] = c // it has come, so nobody need remember the failure for it
	r.fail(fault.New(fault.RankLost, "%s exited, or lost its connection, while waiting for the other ranks to join", claimant(c)).
		WithExitOf(int(c.GetMember().GetPid())))
}

func (r *roster) fail(err *fault.Error) {
	if r.outcome == nil {
		r.outcome = refusal(err)
	}
}

func (r *roster) succeeded() bool { return len(r.outcome.GetMembers()) > 0 }

// served reports whether every rank has had the outcome.
func (r *roster) served() bool { return r.outcome != nil && r.present == 0 && len(r.claims) == r.size }

func refusal(err *fault.Error) *wire.Outcome { return &wire.Outcome{Failure: wire.FailureOf(err)} }

func claimant(c *wire.Claim) string {
	return describe(int(c.GetRank()), string(c.GetMember().GetHost()), int(c.GetMember().GetPid()))
}

func describe(rank int, host string, pid int) string {
	return fmt.Sprintf("rank %d (host %s, pid %d)", rank, host, pid)
}

// seconds writes a time in the unit that settings use.
func seconds(d time.Duration) string { return strconv.FormatFloat(d.Seconds(), 'f', -1, 64) + "s" }
