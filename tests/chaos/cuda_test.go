//go:build gpu

package chaos_test

import "goccl/tests/gpu"

// With this tag, the campaign's calls are on CUDA memory.
func init() { newStream = func() stream { return gpu.NewStream() } }
