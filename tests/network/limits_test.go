package network_test

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/core"
	"goccl/internal/netns"
)

// leaveOneDescriptor uses up all of the process's descriptors but one.
func leaveOneDescriptor() error {
	time.Sleep(200 * time.Millisecond) // so that the rendezvous's connections have closed; if one is late, two are left
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 200, Max: 200}); err != nil {
		return err
	}
	for last := -1; ; {
		fd, err := unix.Dup(0)
		if err != nil {
			return unix.Close(last)
		}
		last = fd
	}
}

// limitFiles sets `ulimit -f`, and lets SIGXFSZ kill the process as it would a C program. Go would ignore it.
func limitFiles(size uint64) error {
	var byDefault [4]uint64 // the kernel's struct sigaction
	const maskSize = 8
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGXFSZ), uintptr(unsafe.Pointer(&byDefault)), 0, maskSize, 0, 0)
	if errno != 0 {
		return os.NewSyscallError("rt_sigaction", errno)
	}
	return unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: size})
}

func TestAFirstMessageArrivesOnTheLastDescriptor(t *testing.T) {
	for _, encrypted := range []bool{false, true} {
		r := job{
			script: script{Size: 2, Elements: 300, Rounds: 1, OneWay: core.Send, Unconnected: true},
			env:    []string{"NCCL_SHM_DISABLE=1", fmt.Sprint("GOCCL_TLS=", encrypted)},
			adjust: func(s *script, _ *[]string) { s.OneDescriptor = s.Rank == 1 },
		}.ready(t).proceed()
		for _, p := range r.all {
			p.expect(t, "sent")
		}
		r.proceed().result(t)
	}
}

func TestALowLimitOnFilesFallsBackToTCP(t *testing.T) {
	for name, limits := range map[string][]uint64{
		"1 MiB": {1 << 20, 1 << 20, 1 << 20}, "on rank 0 alone": {1 << 20, 0, 0}, "one byte on another": {0, 0, 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := job{script: script{Size: 3, Elements: 100_000, Rounds: 2},
				adjust: func(s *script, _ *[]string) { s.FileLimit = limits[s.Rank] }}.run(t)
			for rank, p := range r.all {
				if warned := strings.Contains(p.log.String(), "using TCP in place of shared memory"); warned != (limits[rank] > 0) {
					t.Errorf("rank %d warned: %t\n%s", rank, warned, &p.log)
				}
			}
		})
	}
}

func TestAMissingInterfaceIsNamedBeforeAnyWait(t *testing.T) {
	for name, env := range map[string][]string{"by id": nil, "at an address": {"NCCL_COMM_ID=10.200.0.1:29550", "GOCCL_TOKEN=open sesame"}} {
		t.Run(name, func(t *testing.T) {
			h := simulate(t, netns.Config{Hosts: 2, Dead: true})
			r := job{script: short, hosts: h, env: append(env, "NCCL_SOCKET_IFNAME=ens5,ib")}.begin(t)
			for rank, p := range r.all {
				wantParts(t, p.expect(t, "error"), "NCCL_SOCKET_IFNAME=ens5,ib", "lo (", "dead0 (", "eth0 ("+h[rank].IPv4.String())
			}
		})
	}
}
