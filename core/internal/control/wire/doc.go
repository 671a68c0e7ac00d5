// Package wire holds the control plane's messages and its gRPC service. It owns no state.
//
// control.proto is the protocol of package control: the rendezvous, and the links between processes. questions.proto is what the
// ranks of a communicator say to each other over those links. wire.go converts the values that several packages send.
package wire

//go:generate protoc --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. control.proto lease.proto questions.proto
