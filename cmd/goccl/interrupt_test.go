package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// Each command is stuck reading a named pipe that stays open and empty, so it cannot notice that it was cancelled.
func TestAStuckCommandEndsOnCtrlC(t *testing.T) {
	for _, arguments := range []string{"topo --file PIPE", "topo", "plan --topo PIPE", "trace DIR", "doctor", "status 127.0.0.1:1"} {
		t.Run(arguments, func(t *testing.T) {
			t.Parallel()
			directory := t.TempDir()
			pipe := filepath.Join(directory, "goccl-1-1.trace.jsonl")
			if err := syscall.Mkfifo(pipe, 0o600); err != nil {
				t.Fatal(err)
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			argv := strings.Fields(strings.NewReplacer("PIPE", filepath.Base(pipe), "DIR", ".").Replace(arguments))
			command := exec.CommandContext(ctx, tree+"/bin/goccl", argv...)
			command.Dir, command.Env = directory, append(os.Environ(), "NCCL_CONF_FILE="+pipe)
			if err := command.Start(); err != nil {
				t.Fatal(err)
			}
			writer := openWhenRead(ctx, pipe)
			defer writer.Close()
			_ = command.Process.Signal(syscall.SIGINT)
			_ = command.Wait()
			if command.ProcessState.ExitCode() != 130 {
				t.Errorf("it ended with %v", command.ProcessState)
			}
		})
	}
}

// openWhenRead opens a named pipe for writing once another process has opened it for reading.
func openWhenRead(ctx context.Context, pipe string) *os.File {
	for {
		file, err := os.OpenFile(pipe, os.O_WRONLY|syscall.O_NONBLOCK, 0)
		if err == nil || ctx.Err() != nil {
			return file
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func TestRunKeepsHangupsIgnoredUnderNohup(t *testing.T) {
	output, err := exec.Command("nohup", tree+"/bin/goccl", "run", "--", "sh", "-c", "kill -HUP $$; echo alive").CombinedOutput()
	if err != nil || !strings.Contains(string(output), "alive") {
		t.Errorf("%v: %s", err, output)
	}
}
