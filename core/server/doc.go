// Package server is goccl's control server alone, which goccl serve runs. The ranks of many jobs can rendezvous there. It
// also relays the encrypted traffic of ranks that cannot dial each other. It keeps the leases of elastic jobs. With [Reduce], it
// sums jobs' all-reduces.
//
// The server owns one TCP port. Ranks prove GOCCL_TOKEN there before anything else; with no token, they must be the server's own user.
// gRPC's health and reflection services, and Prometheus metrics at /metrics, are open to all, and tell only figures.
//
// Start reading at [Run], in server.go.
package server
