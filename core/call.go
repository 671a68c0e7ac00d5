package core

import "time"

// Call is one rank's part in an operation. With n ranks and blocks of c elements, the buffers hold:
//
//	Kind           Send          Recv
//	AllReduce      c             c
//	Broadcast      c, at Root    c
//	Reduce         c             c, at Root
//	AllGather      c             n·c
//	ReduceScatter  n·c           c
//	AllToAll       n·c           n·c
//	Gather         c             n·c, at Root
//	Scatter        n·c, at Root  c
//	Send           c
//	Recv                         c
//	Put            c
//	PutSignal      c
//
// A buffer of n·c elements may instead be [Blocks] of any lengths. One that a rank does not use is ignored. To work in
// place, pass the same buffer twice, or make the smaller one this rank's block of the larger.
//
// A Barrier, a Signal and a WaitSignal use no buffer. Each runs on Stream if Send is CUDA memory, which may have no elements.
//
// A Put writes into Root's part of a [Window], and is complete once Send may be changed. A Signal reaches Root after all of
// this rank's earlier puts to it, and PutSignal does both. WaitSignal takes signals from Root; their data is then in place.
type Call struct {
	Kind       Kind
	Send, Recv Buffer
	Op         Op
	Root       int           // the root, or the peer
	Tag        int           // a Recv takes the earliest message with its tag, and a WaitSignal only signals with its tag
	Scale      Buffer        // PreMulSum's factor: one element, of the buffers' type or a host float64
	Stream     uintptr       // a cudaStream_t, for CUDA memory
	Timeout    time.Duration // zero takes the communicator's

	// Bits, if it is 8 or 4, makes an AllReduce or a ReduceScatter send only so many for each value. Feedback is optional, and has a
	// float32 for each element of Send. It starts as zeros, and carries what one call rounds away into the next.
	Bits     int
	Feedback Buffer

	Window  *Window // where a put goes
	Offset  int     // in bytes
	Signals int     // how many a WaitSignal takes; zero means one

	Views []View // host memory for which the buffers hold packed copies
}
