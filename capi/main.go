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

	"goccl/internal/exit"
	"goccl/internal/threads"
)

// Embedding the headers makes a change to them rebuild the package. Go's build cache watches only a package's own
// directory and the files that it embeds.
//
//go:embed include/*.h
var _ embed.FS

func main() {}

//export goStart
func goStart(generation C.unsigned) (status C.Status) {
	defer guard(&status)
	runtime.GOMAXPROCS(procsFor(1))
	coreGeneration = uint64(generation)
	threads.SetReserver(reserveThreads)
	exit.SetInstaller(installExitHook)
	// The runtime opens its poller at the first timer, and ends the process if it cannot. The front has just seen that
	// descriptors are free, which may not be so later.
	time.AfterFunc(time.Hour, func() {}).Stop()
	return 0
}

// signalStackBytes is the stack kept free for the host's signal handlers.
const signalStackBytes = 96 << 10

// reserveStack grows the caller's goroutine stack, which starts at a few kilobytes. A signal handler that the host
// installed without SA_ONSTACK runs on that stack, and would otherwise overwrite the heap. Always pass false: the
// runtime grows the stack to fit this function's frame, whether or not the array in it is touched.
//
//go:noinline
func reserveStack(touch bool) {
	if touch {
		var room [signalStackBytes]byte
		keep(&room)
	}
}

//go:noinline
func keep(*[signalStackBytes]byte) {}
