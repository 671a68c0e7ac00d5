// Package network has only tests. They run ranks as processes on simulated hosts, which are network namespaces, and
// cut, slow, block or damage the links between those.
//
// The test binary starts copies of itself as the ranks, and each runs a script (rank_test.go). The tests own those
// processes and the namespaces.
//
// Start at the type job in job_test.go, and then read faults_test.go.
package network
