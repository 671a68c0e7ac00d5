package main

// void installExitHook(void);
import "C"

import "goccl/core"

func installExitHook() { C.installExitHook() }

//export goBeforeExit
func goBeforeExit() {
	defer func() { _ = recover() }() // The process is ending anyway.
	core.AwaitDeliveries()
}
