// Package gpu runs calls on CUDA memory. It chooses an executor for each call, and orders the calls of a group.
//
// Start reading at group.go.
package gpu
