package netns

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"syscall"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

// namespace is a thread in network, host name and mount namespaces of its own. What it opens or starts is in them too.
type namespace struct {
	thread  int
	tasks   chan func()
	closed  chan struct{}
	closing sync.Once
}

func newNamespace(name string, ipv6 bool) (*namespace, error) {
	s := &namespace{tasks: make(chan func()), closed: make(chan struct{})}
	entered := make(chan error)
	onDisposableThread(func() {
		s.thread = unix.Gettid()
		err := enter(name, ipv6)
		entered <- err
		if err != nil {
			return
		}
		for {
			select {
			case task := <-s.tasks:
				task()
			case <-s.closed:
				return
			}
		}
	})
	if err := <-entered; err != nil {
		return nil, err
	}
	return s, nil
}

// onDisposableThread starts f on a thread that ends with it. The main thread cannot end, and /proc/self describes it.
func onDisposableThread(f func()) {
	locked := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			onDisposableThread(f)
			runtime.UnlockOSThread()
			close(locked)
			return
		}
		close(locked)
		f()
	}()
	<-locked
}

func enter(name string, ipv6 bool) error {
	if err := unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWUTS | unix.CLONE_NEWNS); err != nil {
		return errors.Wrapf(ErrUnavailable, "unshare: %v", err)
	}
	if err := unix.Sethostname([]byte(name)); err != nil {
		return errors.Wrapf(ErrUnavailable, "sethostname: %v", err)
	}
	// A new sysfs lists this namespace's interfaces. Some containers refuse one, and sockets work without.
	if unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "") == nil {
		_ = unix.Mount("sysfs", "/sys", "sysfs", unix.MS_RDONLY, "")
	}
	if !ipv6 { // the file is missing if the kernel has no IPv6 at all
		_ = os.WriteFile("/proc/sys/net/ipv6/conf/all/disable_ipv6", []byte("1"), 0)
	}
	return nil
}

func (s *namespace) close() { s.closing.Do(func() { close(s.closed) }) }

// Do runs f inside, one call at a time. Sockets that f opens stay inside, but goroutines that it starts do not.
func (s *namespace) Do(f func() error) error {
	result := make(chan error, 1)
	select {
	case s.tasks <- func() { result <- f() }:
		return <-result
	case <-s.closed:
		return errors.New("the simulated network is closed")
	}
}

// Start starts a command inside. It is killed when the network is closed, or this process ends.
func (s *namespace) Start(command *exec.Cmd) error {
	if command.SysProcAttr == nil {
		command.SysProcAttr = &syscall.SysProcAttr{}
	}
	command.SysProcAttr.Pdeathsig = syscall.SIGKILL
	return s.Do(command.Start)
}

// Output runs one of iproute2's programs inside.
func (s *namespace) Output(program string, args ...string) (string, error) {
	return s.run("", program, args...)
}

func (s *namespace) batch(program string, lines ...string) error {
	if len(lines) == 0 {
		return nil
	}
	_, err := s.run(strings.Join(lines, "\n")+"\n", program, "-batch", "-")
	return err
}

func (s *namespace) nft(rules string) error {
	_, err := s.run(rules+"\n", "nft", "--file", "-")
	return err
}

func (s *namespace) setSysctl(name, value string) error {
	return s.Do(func() error {
		if err := os.WriteFile("/proc/sys/"+name, []byte(value), 0); err != nil { // some containers mount it read-only
			return errors.Wrap(ErrUnavailable, err.Error())
		}
		return nil
	})
}

func (s *namespace) run(input, program string, args ...string) (string, error) {
	for _, directory := range []string{"", "/usr/sbin/", "/sbin/"} { // an ordinary user's PATH lacks the last two
		path, err := exec.LookPath(directory + program)
		if err != nil {
			continue
		}
		var output strings.Builder
		command := exec.Command(path, args...)
		command.Stdin, command.Stdout, command.Stderr = strings.NewReader(input), &output, &output
		if err = s.Start(command); err == nil {
			err = command.Wait()
		}
		return output.String(), errors.Wrapf(err, "%v: %s", command, strings.TrimSpace(output.String()))
	}
	debianPackage := "iproute2"
	if program == "nft" {
		debianPackage = "nftables"
	}
	return "", errors.Wrapf(ErrUnavailable, "%s is missing (install %s)", program, debianPackage)
}
