// Package netns simulates a cluster on one Linux machine, for tests and benchmarks. Each host is a set of namespaces
// with a veth cable to a bridge, which has a namespace of its own. Only threads of this process, and the processes that
// they start, hold those namespaces: the machine's own gains nothing, and nothing outlives a kill -9.
//
// It needs iproute2's ip and tc, and either root or [Rerun].
//
// Start reading at [New], in netns.go. namespace.go keeps a thread in each host's namespaces. cable.go and tamper.go lose, delay,
// watch and damage frames. relay.go makes long links.
package netns
