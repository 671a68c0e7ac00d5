package logs_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/pkg/errors"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"goccl/core/internal/config"
	"goccl/core/internal/logs"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// redirect makes file the standard error until the test ends.
func redirect(t *testing.T, file *os.File, flags int) {
	t.Helper()
	saved, err := unix.Dup(2)
	must(t, err)
	must(t, unix.Dup3(int(file.Fd()), 2, flags))
	t.Cleanup(func() {
		must(t, unix.Dup3(saved, 2, 0))
		must(t, unix.Close(saved))
		must(t, file.Close())
	})
}

func capture(t *testing.T, flags int) (path string) {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "stderr"))
	must(t, err)
	redirect(t, file, flags)
	return file.Name()
}

var prefix = regexp.MustCompile(`(?m)^\d{4}-\d\d-\d\d [\d:.]+ \S*:\d+ goccl `)

func wantLog(t *testing.T, path, want string) {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	if got := prefix.ReplaceAllString(string(data), ""); got != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
}

func TestLevelsAndSubsystems(t *testing.T) {
	for settings, want := range map[[2]string]string{
		{"", ""}:          "WARN [COLL] late\n",
		{"INFO", ""}:      "INFO [SHM] linked\nWARN [COLL] late\n",
		{"INFO", "COLL"}:  "INFO [COLL] called\nWARN [COLL] late\n",
		{"TRACE", "INIT"}: "DEBUG [INIT] dialing\nWARN [COLL] late\n",
	} {
		t.Setenv("NCCL_DEBUG", settings[0])
		t.Setenv("NCCL_DEBUG_SUBSYS", settings[1])
		s, err := config.Load()
		must(t, err)
		s.Notes = nil
		stderr := capture(t, 0)
		log := logs.New(s)
		log.Named("INIT").Debug("dialing")
		log.Named("INIT").Named("SHM").Info("linked")
		log.Named("COLL").Info("called")
		log.Named("COLL").Warn("late")
		wantLog(t, stderr, want)
	}
}

func TestLongMessagesStayReadable(t *testing.T) {
	stderr := capture(t, 0)
	log := logs.New(config.Settings{}).With(zap.Int("rank", 3))
	log.Error("goccl: ranks disagree\n  rank 0: 100%", zap.String("name", "my group"), zap.Error(errors.New("one\ntwo")))
	wantLog(t, stderr, "ERROR ranks disagree rank=3 name=\"my group\"\n      rank 0: 100%\n    error: one\n    two\n")
}

func TestFile(t *testing.T) {
	stderr, dir := capture(t, 0), t.TempDir()
	s := config.Settings{Debug: config.Info, DebugFile: dir + "/%p.%%p.%x"}
	logs.New(s).Info("first")
	logs.New(s).Warn("second")
	wantLog(t, fmt.Sprintf("%s/%d.%%p.%%x", dir, os.Getpid()), "INFO first\nWARN second\n")
	wantLog(t, stderr, "WARN second\n")

	logs.New(config.Settings{DebugFile: stderr}).Warn("once")
	wantLog(t, stderr, "WARN second\nWARN once\n")

	missing := filepath.Join(t.TempDir(), "no", "log")
	logs.New(config.Settings{DebugFile: missing})
	if text, _ := os.ReadFile(stderr); !strings.Contains(string(text), fmt.Sprintf("NCCL_DEBUG_FILE=%q is ignored", missing)) {
		t.Errorf("got %s", text)
	}
}

func TestANoteIsLoggedOnceWhenItsLevelIsOn(t *testing.T) {
	stderr := capture(t, 0)
	notes := []config.Note{{Warning: true, Text: stderr}, {Text: stderr}} // the path is new in each run
	for _, level := range []config.Verbosity{config.Warn, config.Info, config.Info} {
		logs.New(config.Settings{Debug: level, Notes: notes})
	}
	wantLog(t, stderr, "WARN [ENV] "+stderr+"\nINFO [ENV] "+stderr+"\n")
}

func TestLoggersShareDescriptors(t *testing.T) {
	s := config.Settings{DebugFile: filepath.Join(t.TempDir(), "log")}
	count := func() int {
		logs.New(s)
		open, err := os.ReadDir("/proc/self/fd")
		must(t, err)
		return len(open)
	}
	if first, second := count(), count(); second > first {
		t.Errorf("%d descriptors became %d", first, second)
	}
}

// Had this gone to descriptor 2 through package os, the test would die of SIGPIPE.
func TestABrokenPipeIsHarmless(t *testing.T) {
	reader, writer, err := os.Pipe()
	must(t, err)
	must(t, reader.Close())
	redirect(t, writer, 0)
	logs.New(config.Settings{}).Error("lost")

	stderr := capture(t, 0)
	logs.New(config.Settings{}).Error("found")
	wantLog(t, stderr, "ERROR found\n")
}

func TestAFileThatTookDescriptorTwoIsLeftAlone(t *testing.T) {
	capture(t, 0)
	logs.New(config.Settings{})
	usurper := capture(t, unix.O_CLOEXEC)
	logs.New(config.Settings{}).Error("elsewhere")
	wantLog(t, usurper, "")
}
