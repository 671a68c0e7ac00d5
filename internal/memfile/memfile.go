package memfile

import (
	"math"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"goccl/internal/fork"
)

// Limit is the size in bytes of the largest file that this process may make.
func Limit() int64 {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_FSIZE, &limit); err != nil || limit.Cur > math.MaxInt64 {
		return math.MaxInt64
	}
	return int64(limit.Cur)
}

// Fits returns an error that names the limit, if a file of so many bytes would pass it.
func Fits(size int64) error {
	if limit := Limit(); size > limit {
		return errors.Errorf("it needs a file of %d KiB, and the limit on a file's size (ulimit -f) is %d KiB",
			(size+1023)>>10, limit>>10)
	}
	return nil
}

// Create makes a zeroed file that has no name in any file system. The caller closes it.
func Create(name string, size int) (fork.File, error) {
	if err := Fits(int64(size)); err != nil {
		return fork.File{}, err
	}
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return fork.File{}, errors.Wrap(err, "memfd_create")
	}
	file := fork.Adopt(fd)
	if err := unix.Ftruncate(fd, int64(size)); err != nil {
		file.Close()
		return fork.File{}, errors.Wrap(err, "sizing shared memory")
	}
	return file, nil
}
