// Package gpu tests goccl's Go API on a real GPU, with each rank in a process of its own unless a test says otherwise.
// The tests need the build tag gpu, and fail without a GPU: run them with `make test-gpu-go`.
package gpu
