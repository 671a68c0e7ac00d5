package kernels

// These mirror hold.h, which explains their fields.

import (
	"sync/atomic"

	"goccl/core/internal/cuda"
)

// HoldState is what the host tells the kernels of failed calls, and what they tell it.
type HoldState struct {
	TrapBelow                            atomic.Uint64
	Released, Holding, Trapping, MayTrap atomic.Uint32
}

// Hold is the part of a kernel's argument that says what to do if its call fails. The zero value lets the stream go on.
type Hold struct {
	State cuda.Ptr
	Call  uint64
}

// Guard holds its stream unless the 32-bit count at Flag has reached Value. With no Flag it always does.
type Guard struct {
	Hold  Hold
	Flag  cuda.Ptr
	Value uint32
}
