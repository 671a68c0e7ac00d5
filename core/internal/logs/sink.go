package logs

/*
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

// Writes what it can. The SIGPIPE of a broken pipe, and the SIGXFSZ of a file that has reached `ulimit -f`, are held back
// and dropped, whatever the host does with those signals.
static void writeQuietly(int fd, const char* text, size_t size) {
	sigset_t held, before;
	sigemptyset(&held);
	sigaddset(&held, SIGPIPE);
	sigaddset(&held, SIGXFSZ);
	pthread_sigmask(SIG_BLOCK, &held, &before);
	while (size > 0) {
		ssize_t written = write(fd, text, size);
		if (written > 0) {
			text += written;
			size -= written;
		} else if (written < 0 && (errno == EPIPE || errno == EFBIG)) {
			sigtimedwait(&held, NULL, &(struct timespec){0});
			break;
		} else if (written < 0 && errno == EAGAIN) {
			if (poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 100) == 0) break;
		} else if (written == 0 || errno != EINTR) {
			break;
		}
	}
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}
*/
import "C"

import (
	"sync"
	"unsafe"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/fork"
)

// sink is a descriptor that lives as long as the process.
type sink struct {
	mu sync.Mutex // keeps entries whole, and guards fd
	fd int        // negative discards
}

var (
	stderr = &sink{fd: -1}

	filesMu sync.Mutex
	files   = map[string]*sink{}
)

func (s *sink) Write(text []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fd >= 0 {
		C.writeQuietly(C.int(s.fd), (*C.char)(unsafe.Pointer(unsafe.SliceData(text))), C.size_t(len(text)))
	}
	return len(text), nil
}

func (s *sink) identity() (id [2]uint64, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var stat unix.Stat_t
	err := unix.Fstat(s.fd, &stat)
	return [2]uint64{stat.Dev, stat.Ino}, err == nil
}

func (s *sink) isSameFile(other *sink) bool {
	a, known := s.identity()
	b, _ := other.identity()
	return known && a == b
}

// standardError returns the sink for standard error. The process keeps one duplicate of descriptor 2, which each call points
// at what that descriptor is now.
func standardError() *sink {
	stderr.mu.Lock()
	defer stderr.mu.Unlock()
	// Once the host has closed descriptor 2, the next file opened takes its number: perhaps our shared memory. Such a
	// file is close-on-exec, and a real standard error is not.
	if flags, err := unix.FcntlInt(2, unix.F_GETFD, 0); err != nil || flags&unix.FD_CLOEXEC != 0 {
		return stderr
	}
	if stderr.fd >= 0 {
		_ = unix.Dup3(2, stderr.fd, unix.O_CLOEXEC) // on failure the old one stays
	} else if fd, err := unix.FcntlInt(2, unix.F_DUPFD_CLOEXEC, 3); err == nil {
		stderr.fd = fd
		fork.Own(fd)
	}
	return stderr
}

// logFile opens path the first time that it is asked for. It appends, so ranks may share a file.
func logFile(path string) (*sink, error) {
	filesMu.Lock()
	defer filesMu.Unlock()
	if files[path] == nil {
		fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_APPEND|unix.O_CLOEXEC, 0o666)
		if err != nil {
			return nil, errors.Wrapf(err, "opening %s", path)
		}
		fork.Own(fd)
		files[path] = &sink{fd: fd}
	}
	return files[path], nil
}
