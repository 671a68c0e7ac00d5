package device

import "goccl/core/internal/call"

// Posted is a call as one rank shows it to the others.
type Posted struct {
	*call.Record
	Captured bool // in a CUDA graph
}

// Mismatch compares two ranks' posts of one collective, or a send with its receive. It returns nil if they agree. Where a call has
// lists of counts, comparing those is left to the executor, which knows where they lie.
func Mismatch(a, b Posted) error {
	switch {
	case !call.Agree(*a.Record, *b.Record):
		return call.Mismatch(*a.Record, *b.Record)
	case a.Captured && !b.Captured:
		return call.CaptureMismatch(*a.Record, *b.Record)
	case b.Captured && !a.Captured:
		return call.CaptureMismatch(*b.Record, *a.Record)
	default:
		return nil
	}
}
