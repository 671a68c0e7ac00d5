// Package stopped has only a test. It stops every process of a job for longer than any of its timeouts, as a scheduler
// does when it suspends a job, and checks that the job then goes on.
//
// The test binary starts copies of itself as the ranks, and owns those processes. Start at scenarios, in
// stopped_test.go.
package stopped
