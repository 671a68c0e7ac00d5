// Package server is goccl's control server alone, which goccl serve runs. The ranks of many jobs can rendezvous there. It
// also relays the encrypted traffic of ranks that cannot dial each other. Any other job no longer needs it once it has formed.
//
// The server owns one TCP port, which speaks four protocols. Ranks, at the rendezvous and at the relay, prove GOCCL_TOKEN before anything else; with no token,
// they must be the server's own user. gRPC's health and reflection services, and Prometheus metrics at /metrics, are open to
// all, and tell only figures.
//
// Start reading at [Run], in server.go.
package server
