package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/pkg/errors"
	"github.com/spf13/cobra"
)

func runCommand() *cobra.Command {
	var shareGPU, localRankZero bool
	command := &cobra.Command{
		Use:   "run [--share-gpu [--local-rank-zero]] -- PROGRAM [ARGUMENT...]",
		Short: "Run an NCCL program on goccl",
		Long:  "Preloads goccl's libnccl.so.2, and becomes the program. Its child processes get the library too.",
		Example: "  goccl run -- ./all_reduce_perf\n" +
			"  goccl run --share-gpu -- torchrun --nproc-per-node 4 train.py",
		Args:                  cobra.MinimumNArgs(1),
		DisableFlagsInUseLine: true,
		RunE: func(_ *cobra.Command, argv []string) error {
			libraries := []string{"libgoccl-run.so", "libnccl.so.2"}
			switch {
			case localRankZero:
				publishGPUList()
				_ = os.Setenv("GOCCL_LOCAL_RANK_ZERO", "1")
			case shareGPU:
				publishGPUList()
				libraries = append(libraries, "libgoccl-share-gpu.so")
			}
			for _, name := range libraries {
				if err := preload(name); err != nil {
					return err
				}
			}
			return execProgram(argv)
		},
	}
	command.Flags().SetInterspersed(false)
	command.Flags().BoolVar(&shareGPU, "share-gpu", false,
		"give each of torchrun's workers one GPU, in turn, and let its LOCAL_RANK name that GPU")
	command.Flags().BoolVar(&localRankZero, "local-rank-zero", false,
		"share GPUs by giving every worker LOCAL_RANK=0, as JAX, CuPy and programs with a static CUDA runtime need")
	return command
}

func preload(name string) error {
	executable, err := os.Executable()
	if err != nil {
		return errors.Wrap(err, "find goccl's files")
	}
	library := filepath.Join(filepath.Dir(executable), "../lib", name)
	if _, err := os.Stat(library); err != nil {
		return errors.Wrap(err, "run `make build`")
	}
	switch {
	case strings.ContainsAny(library, ":;$"):
		return errors.Errorf("the loader cannot take a path with a colon, a semicolon or a dollar sign: %s", library)
	case strings.Contains(library, " "): // LD_PRELOAD is split at spaces too
		prepend("LD_LIBRARY_PATH", filepath.Dir(library))
		prepend("LD_PRELOAD", filepath.Base(library))
	default:
		prepend("LD_PRELOAD", library)
	}
	return nil
}

func prepend(variable, entry string) {
	entries := slices.DeleteFunc(strings.Split(os.Getenv(variable), ":"), func(old string) bool { return old == "" || old == entry })
	_ = os.Setenv(variable, strings.Join(slices.Insert(entries, 0, entry), ":"))
}

// publishGPUList puts the list of GPUs in GOCCL_SHARE_GPU, from which libgoccl-run.so gives each worker one. It must not
// ask CUDA for the list, since starting CUDA fixes which GPUs are visible.
func publishGPUList() {
	if _, nested := os.LookupEnv("GOCCL_SHARE_GPU"); nested {
		return
	}
	visible, chosen := os.LookupEnv("CUDA_VISIBLE_DEVICES")
	gpus := strings.FieldsFunc(visible, func(r rune) bool { return strings.ContainsRune(`, "'`, r) })
	if !chosen {
		devices, _ := filepath.Glob("/dev/nvidia[0-9]*")
		for i := range devices {
			gpus = append(gpus, strconv.Itoa(i))
		}
	}
	_ = os.Setenv("GOCCL_SHARE_GPU", strings.Join(gpus, ","))
}

// exitStatus is an error for which a shell has a status of its own.
type exitStatus struct {
	error
	status int
}

// execProgram replaces this process with the program. It returns only if that fails, with the status that a shell would
// give.
func execProgram(argv []string) error {
	path, err := exec.LookPath(argv[0])
	if err == nil || errors.Is(err, exec.ErrDot) {
		err = syscall.Exec(path, argv, os.Environ())
		if errors.Is(err, syscall.ENOEXEC) { // a script with no #! line
			err = syscall.Exec("/bin/sh", append([]string{"sh", path}, argv[1:]...), os.Environ())
		}
		err = errors.Wrapf(err, "run %s", argv[0])
	}
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, os.ErrNotExist) {
		return exitStatus{err, 127}
	}
	return exitStatus{err, 126}
}
