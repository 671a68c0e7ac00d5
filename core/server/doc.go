// Package server is goccl's control server alone, which goccl serve runs. The ranks of many jobs can rendezvous there. It
// carries no tensor data, and a job that has formed no longer needs it.
//
// The server owns one TCP port, which speaks three protocols. Ranks prove GOCCL_TOKEN before anything else; with no token,
// they must be the server's own user. gRPC's health and reflection services, and Prometheus metrics at /metrics, are open to
// all, and tell only counts.
//
// Start reading at [Run], in server.go.
package server
