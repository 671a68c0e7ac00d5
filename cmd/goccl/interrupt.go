package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

const interruptedStatus = 130

// graceOf is how long the command that args name may go on after a signal. Only those that have something to clean up get
// any time, and they normally need far less.
func graceOf(root *cobra.Command, args []string) time.Duration {
	command, _, err := root.Find(args)
	if err != nil {
		return 0
	}
	switch command.Name() {
	case "bench", "serve":
		return 10 * time.Second
	case "doctor", "status", "trace":
		return time.Second
	default:
		return 0
	}
}

// watchSignals returns a context that Ctrl-C, SIGTERM or a hangup cancels. If the command is still running when its
// grace has passed, the process exits. So every command ends, even one that is stuck in a system call or in a driver.
func watchSignals(grace time.Duration) context.Context {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // under nohup it stays ignored, for the program that `goccl run` becomes too
		signal.Notify(signals, syscall.SIGHUP)
	}
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		<-signals
		cancel()
		time.Sleep(grace)
		time.AfterFunc(time.Second, func() { os.Exit(interruptedStatus) }) // standard error may be a full pipe
		os.Exit(reportInterrupt())
	}()
	return ctx
}

func reportInterrupt() (status int) {
	fmt.Fprintln(os.Stderr, "goccl: interrupted")
	return interruptedStatus
}
