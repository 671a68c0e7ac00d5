package trace

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/pkg/errors"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"goccl/core/internal/call"
	"goccl/internal/memfile"
	"goccl/internal/netif"
)

// A process writes one file in a directory, a JSON object a line. docs/reference/formats.md describes the format.
const (
	formatVersion = 1
	filePattern   = "goccl-*.trace.jsonl"
	maxFileSize   = 1 << 30
)

// line has one field set.
type line struct {
	Header *header       `json:"goccl_trace,omitempty"`
	Comm   *Communicator `json:"communicator,omitempty"`
	Clock  *Comparison   `json:"clock,omitempty"`
	Links  *links        `json:"links,omitempty"`
	Event  *Event        `json:"event,omitempty"`
}

// links replaces any earlier line of its communicator.
type links struct {
	Comm int         `json:"communicator"`
	To   []call.Link `json:"to"`
}

type header struct {
	Version int    `json:"version"`
	Host    string `json:"host"`
	PID     int    `json:"pid"`
	Clock   string `json:"clock"`
	Epoch   int64  `json:"epoch"` // added to a time, it gives about the Unix time
}

// Comparison says that when this file's clock read At, another read At plus Offset, to within Error.
type Comparison struct {
	With   string `json:"with"`
	At     int64  `json:"at"`
	Offset int64  `json:"offset"`
	Error  int64  `json:"error"`
}

// ClockID is equal for processes whose Now agrees.
func ClockID() string {
	space, _ := os.Readlink("/proc/self/ns/time")
	return netif.KernelID() + " " + space
}

// startTime and startTicks are one moment on Go's clock and on CLOCK_MONOTONIC. Go reads that same clock faster than a system
// call does, but hides its origin.
var startTime, startTicks = func() (at time.Time, ticks int64) {
	for range 10 { // try again if the thread was interrupted between the two readings
		var now unix.Timespec
		at = time.Now()
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // it exists on every Linux
		ticks = now.Nano()
		if time.Since(at) < 5*time.Microsecond {
			break
		}
	}
	return at, ticks
}()

// file is shared by a process's Recorders.
type file struct {
	directory string
	log       *zap.Logger

	mu           sync.Mutex
	out          *os.File // nil after an error
	pending      bytes.Buffer
	size         int
	users, comms int
}

var files struct {
	sync.Mutex // before a file's
	open       map[string]*file
}

func openFile(directory string, comm *Communicator, log *zap.Logger) (*file, error) {
	files.Lock()
	defer files.Unlock()
	f := files.open[directory]
	if f == nil {
		if err := os.MkdirAll(directory, 0o750); err != nil {
			return nil, errors.WithStack(err)
		}
		out, err := os.CreateTemp(directory, fmt.Sprintf("goccl-%d-*.trace.jsonl", os.Getpid()))
		if err != nil {
			return nil, errors.WithStack(err)
		}
		if files.open == nil {
			files.open = map[string]*file{}
		}
		f = &file{directory: directory, log: log, out: out}
		files.open[directory] = f
		host, _ := os.Hostname()
		f.write(&line{Header: &header{formatVersion, host, os.Getpid(), ClockID(), startTime.UnixNano() - startTicks}}, false)
	}
	f.users++
	f.comms++
	comm.Key = f.comms
	f.write(&line{Comm: comm}, true)
	return f, nil
}

// write buffers a line, and writes the buffer if it is full or flush is set. What has been written survives kill -9.
func (f *file) write(l *line, flush bool) {
	if f == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.out == nil {
		return
	}
	_ = json.NewEncoder(&f.pending).Encode(l)
	if !flush && f.pending.Len() < 64<<10 {
		return
	}
	f.size += f.pending.Len()
	err := memfile.Fits(int64(f.size)) // writing past `ulimit -f` would raise SIGXFSZ, which ends the host
	if err == nil {
		_, err = f.pending.WriteTo(f.out)
	}
	if err == nil && f.size > maxFileSize {
		err = errors.New("a process records at most 1 GiB")
	}
	if err != nil {
		f.log.Sugar().Warnf("GOCCL_TRACE: recording has stopped: %v", err)
		_ = f.out.Close()
		f.out = nil
	}
}

func (f *file) release() {
	if f == nil {
		return
	}
	files.Lock()
	defer files.Unlock()
	f.users--
	if f.users == 0 {
		delete(files.open, f.directory)
		if f.out != nil {
			if memfile.Fits(int64(f.size+f.pending.Len())) == nil {
				_, _ = f.pending.WriteTo(f.out)
			}
			_ = f.out.Close()
		}
	}
}
