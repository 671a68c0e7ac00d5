// Package wire holds the control plane's messages and gRPC service, generated from control.proto.
package wire

//go:generate protoc --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. control.proto
