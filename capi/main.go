// Command capi is libgoccl-core.so: package core behind the function table of bridge.h, for the C fronts in front/.
//
// Every export defers guard, since a panic that reached C would end the host process.
//
// The runtime would otherwise keep its control group's files open, which a checkpoint could not restore elsewhere.
//
//go:debug containermaxprocs=0
package main

// #include "bridge.h"
import "C"

import (
	"embed"
	"runtime"
	"time"

	"goccl/internal/threads"
)

// Go's build cache watches only a package's own directory and the files that it embeds.
//
//go:embed include/*.h
var _ embed.FS

// maxProcs is the same on any machine. Every rank has a runtime, so one thread a core would be far too many; and even
// on one core, heartbeats need a place beside callers that spin.
const maxProcs = 4

func main() {}

//export goStart
func goStart(generation C.unsigned) (status C.Status) {
	defer guard(&status)
	runtime.GOMAXPROCS(maxProcs)
	coreGeneration = uint64(generation)
	threads.SetReserver(reserveThreads)
	// The runtime opens its poller at the first timer, and ends the process if it cannot. The front has just seen that
	// descriptors are free, which may not be so later.
	time.AfterFunc(time.Hour, func() {}).Stop()
	return 0
}

// signalRoom is the stack kept free for the host's signal handlers.
const signalRoom = 96 << 10

// reserveStack grows the caller's goroutine stack, which starts at a few kilobytes. A handler that the host installed
// without SA_ONSTACK runs on it, and would otherwise overwrite the heap. Pass false: its frame's size does the work.
//
//go:noinline
func reserveStack(touch bool) {
	if touch {
		var room [signalRoom]byte
		keep(&room)
	}
}

//go:noinline
func keep(*[signalRoom]byte) {}
