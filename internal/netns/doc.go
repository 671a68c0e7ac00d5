// Package netns simulates a cluster on one Linux machine, for tests and benchmarks. Each host is a set of namespaces
// with veth cables to bridges, which have a namespace of their own, the hub. Only this process, and the processes that
// it starts, hold those namespaces: the machine's own gains nothing, and nothing outlives a kill -9.
//
// A [Config] lays out the network: rates, delay and loss, sites, several cables, and NAT. While it runs, a test can pull
// a [Cable] and read its counters, and can give a [Host] a firewall, reset its connections or flip a bit on the way to it.
//
// It needs iproute2's ip and tc, and either root or [Rerun]. The relay needs /dev/net/tun. NAT and [Host.BlockInbound]
// need nft.
//
// Start reading at [New], in netns.go. namespace.go keeps a thread in each host's namespaces, switch.go wires the hub,
// and relay.go carries the frames of long links.
package netns
