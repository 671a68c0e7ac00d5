package shortcall

import "unsafe"

// Available reports whether this architecture has Call.
const Available = true

// Call runs void function(void *argument).
//
//go:noescape
func Call(function, argument unsafe.Pointer)
