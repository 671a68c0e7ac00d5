//go:build !amd64

package shortcall

import "unsafe"

// Available reports whether this architecture has Call.
const Available = false

// Call is not Available.
func Call(_, _ unsafe.Pointer) {}
