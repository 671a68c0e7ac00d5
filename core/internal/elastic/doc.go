// Package elastic is the agreement behind an elastic job: who is in it, who computes which shard of a step, and whether the step counts.
// It touches no tensor. docs/internals/elastic.md explains the protocol.
//
// A [Worker] is asked for one [Task] after another. Between two tasks, all workers exchange a note about themselves. Each then applies
// the same rules to the same notes, so no worker leads. After a failure they first shrink their communicator.
//
// [Leases] is the server's side. It lets only one side of a split go on, and passes invitations to new workers.
//
// Start reading at worker.go, and then rules.go.
//
//   - note.go: what workers tell each other.
//   - deal.go: which worker gets which shards.
//   - membership.go and growth.go: making, shrinking and growing the communicator.
//   - ranks.go: keeping the ranks of one worker in step.
//   - holder.go and leases.go: the two ends of the lease.
//   - history.go: what `goccl status` shows.
package elastic
