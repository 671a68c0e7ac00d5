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

// cleanupTimeOf returns how long the subcommand in args may keep running after a signal. Only those that have something
// to clean up get any time, and they normally need far less.
func cleanupTimeOf(root *cobra.Command, args []string) time.Duration {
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

// watchSignals returns a context that Ctrl-C, SIGTERM or a hangup cancels. If the command is still running cleanupTime
// later, the process exits. So every command ends, even one that is stuck in a system call or in a driver.
func watchSignals(cleanupTime time.Duration) context.Context {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	// Under nohup, hangups must stay ignored, also in the program that `goccl run` executes.
	if !signal.Ignored(syscall.SIGHUP) {
		signal.Notify(signals, syscall.SIGHUP)
	}
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		<-signals
		cancel()
		time.Sleep(cleanupTime)
		time.AfterFunc(time.Second, func() { os.Exit(interruptedStatus) }) // standard error may be a full pipe
		os.Exit(reportInterrupt())
	}()
	return ctx
}

func reportInterrupt() (status int) {
	fmt.Fprintln(os.Stderr, "goccl: interrupted")
	return interruptedStatus
}
