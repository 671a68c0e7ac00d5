package netns

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Rerun lets an ordinary user make networks. If this process may not, it runs the whole program again as root of a user
// namespace, and returns that run's exit status, with which the caller should exit. A process that has threads cannot
// enter one itself. ran is false if there is no need or no way; [New] then says which.
func Rerun(ctx context.Context) (status int, ran bool) {
	allowed := make(chan bool)
	onDisposableThread(func() { allowed <- unix.Unshare(unix.CLONE_NEWUTS) == nil })
	if <-allowed || isRerun() {
		return 0, false
	}
	self, err := os.Executable()
	if err != nil {
		return 0, false
	}
	command := exec.CommandContext(ctx, self, os.Args[1:]...)
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
	command.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		Pdeathsig:   syscall.SIGKILL,
	}
	_ = command.Run()
	if command.ProcessState == nil {
		return 0, false
	}
	if ended, ok := command.ProcessState.Sys().(syscall.WaitStatus); ok && ended.Signaled() {
		return 128 + int(ended.Signal()), true
	}
	return command.ProcessState.ExitCode(), true
}

// isRerun reports whether root is the only user here.
func isRerun() bool {
	text, err := os.ReadFile("/proc/self/uid_map")
	mapping := strings.Fields(string(text))
	return err != nil || len(mapping) == 3 && mapping[0] == "0" && mapping[2] == "1"
}
