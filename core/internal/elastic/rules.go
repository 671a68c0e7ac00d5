package elastic

// This file turns the workers' notes into a decision. Every worker that has the notes comes to the same one. But an exchange that fails
// may have succeeded elsewhere, so the rules must also bring together workers that are one decision apart.

import (
	"slices"
	"time"
)

// permission is whether a side may go on.
type permission uint8

const (
	mayGoOn permission = iota
	mustWait
	mustRejoin
)

// permissionOf applies the rules of the lease. unproven says that the communicator has yet to be given leave, since it is new or has lost
// workers. A job that is whole goes on without its server.
func permissionOf(notes []note, unproven bool) permission {
	heard := func(v leaseState) bool { return some(notes, func(n *note) bool { return n.Lease == v }) }
	switch {
	case heard(granted):
		return mayGoOn
	case heard(denied):
		return mustRejoin
	case !some(notes, func(n *note) bool { return n.Synced }): // It would start from a checkpoint.
		return mustWait
	case !unproven:
		return mayGoOn
	case heard(undecided):
		return mustWait
	case some(notes, func(n *note) bool { return n.Synced && !n.Silent }): // There is no other side.
		return mayGoOn
	case heard(serverDown) && !some(notes, func(n *note) bool { return n.Minority }):
		return mayGoOn
	default: // A server that is only out of reach may have given the lease to the other side.
		return mustWait
	}
}

// jobStep is that of the workers who are furthest.
func jobStep(notes []note) (step int64) {
	for _, n := range notes {
		step = max(step, n.Step)
	}
	return step
}

// missedCommit reports whether a worker has the sum of a step which another has committed. That one knew that all had the sum.
func missedCommit(n *note, notes []note) bool {
	return n.Synced && n.Prepared && some(notes, func(other *note) bool { return other.Synced && other.Step == n.Step+1 })
}

// driftedWorkers returns those whose weights differ from the first worker's. All must have computed the same step.
func driftedWorkers(notes []note) (drifted []int) {
	if some(notes, func(n *note) bool { return n.Unchecked }) {
		return nil
	}
	for worker, n := range notes {
		if n.Fingerprint != notes[0].Fingerprint {
			drifted = append(drifted, worker)
		}
	}
	return drifted
}

// sourcesOf returns the worker from which each gets the job's state, which is itself if it has that. It returns nil if all have.
//
// A newcomer that is ahead of the job has trained on the other side of a split. Its state wins, so that no step is lost.
func sourcesOf(notes []note) (sources []int) {
	step := jobStep(notes)
	var current []int
	for worker, n := range notes {
		if n.Synced && n.Step == step {
			current = append(current, worker)
		}
	}
	if len(current) == len(notes) {
		return nil
	}
	if current == nil {
		current = []int{slices.IndexFunc(notes, func(n note) bool { return n.Step == step })}
	}
	turn := 0
	for worker := range notes {
		if slices.Contains(current, worker) {
			sources = append(sources, worker)
		} else {
			sources = append(sources, current[turn%len(current)])
			turn++
		}
	}
	return sources
}

// ownersOf deals a step's shards. With keep, workers keep those that they have computed already.
func ownersOf(notes []note, shards int, keep bool) []int {
	owners, costs := slices.Repeat([]int{nobody}, shards), make([]time.Duration, len(notes))
	for worker := range notes {
		costs[worker] = notes[worker].Cost
		for shard := 0; keep && shard < shards; shard++ {
			if notes[worker].holds(shard) {
				owners[shard] = worker
			}
		}
	}
	deal(owners, costs)
	return owners
}
