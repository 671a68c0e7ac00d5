package network_test

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"math/rand/v2"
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

// script is what a rank does: it joins, says "ready", waits for a line, makes its calls and says how they went.
type script struct {
	Rank, Size int
	Elements   int
	Rounds     int       // negative is for ever
	OneWay     core.Kind // Send or Broadcast: rank 0 only sends
	Marker     bool      // the data is text that a watcher can look for
	Exits      bool      // at once after its last call, without destroying the communicator
	User       int
	NoLocking  bool // it may lock no memory

	FromAny       bool   // the receiver of a OneWay Send names no sender
	Unconnected   bool   // it makes no call before it is ready
	OneDescriptor bool   // it has only one left when it is ready
	FileLimit     uint64 // its `ulimit -f` in bytes, unless 0

	Server, Job string // the rendezvous, if set; else rank 0 prints the id, and the others read it
}

const marker = "plain tensor data, thirty-two B."

func TestMain(m *testing.M) {
	if text := os.Getenv("GOCCL_TEST_SCRIPT"); text != "" {
		var s script
		err := json.Unmarshal([]byte(text), &s)
		if err == nil {
			err = s.run()
		}
		if err != nil {
			fmt.Println("error", strings.ReplaceAll(err.Error(), "\n", " "))
		}
		return
	}
	if role := os.Getenv("GOCCL_TEST_LINK_END"); role != "" {
		if err := runLinkEnd(role); err != nil {
			fmt.Println("error", err)
		}
		return
	}
	if status, ran := netns.Rerun(context.Background()); ran {
		os.Exit(status)
	}
	m.Run()
}

func (s *script) id() (id core.UniqueID, err error) {
	switch {
	case s.Server != "":
		return core.UniqueIDAt(s.Server, s.Job)
	case os.Getenv("NCCL_COMM_ID") != "":
		return core.NewUniqueID()
	case s.Rank == 0:
		id, err = core.NewUniqueID()
		if err == nil {
			fmt.Printf("id %x\n", id)
		}
		return id, err
	}
	var text string
	_, err = fmt.Scanln(&text)
	if err == nil {
		_, err = hex.Decode(id[:], []byte(text))
	}
	return id, err
}

func (s *script) run() error {
	if s.NoLocking {
		if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: 64 << 10}); err != nil {
			return err
		}
	}
	if s.FileLimit > 0 {
		if err := limitFiles(s.FileLimit); err != nil {
			return err
		}
	}
	if s.User != 0 {
		if err := syscall.Setuid(s.User); err != nil {
			return err
		}
		_ = unix.Prctl(unix.PR_SET_DUMPABLE, 1, 0, 0, 0) // as if it had been started by that user
	}
	id, err := s.id()
	if err != nil {
		return err
	}
	ctx := context.Background()
	c, err := core.Init(ctx, id, s.Rank, s.Size, core.Config{Timeout: 2 * time.Minute})
	if err != nil {
		return err
	}
	if !s.Unconnected {
		if err := c.Do(ctx, &core.Call{Kind: core.Barrier}); err != nil {
			return err
		}
	}
	if s.OneDescriptor {
		if err := leaveOneDescriptor(); err != nil {
			return err
		}
	}
	fmt.Println("ready")
	_, _ = fmt.Scanln(new(string))

	digest, data := sha256.New(), make([]float32, s.Elements)
	bytes, rng := unsafe.Slice((*byte)(unsafe.Pointer(&data[0])), 4*len(data)), rand.New(rand.NewPCG(uint64(s.Rank), 1))
	for round := 0; round != s.Rounds; round++ {
		for i := range data {
			data[i] = float32(rng.NormFloat64())
		}
		calls := []core.Kind{core.AllReduce, core.Broadcast}
		if s.Marker {
			copy(bytes, strings.Repeat(marker, 4))
		}
		root := 0
		if s.OneWay == core.Send {
			calls, root = []core.Kind{core.Send + core.Kind(s.Rank)}, 1-s.Rank
			if s.FromAny && s.Rank == 1 {
				root = core.AnyRank
			}
		} else if s.OneWay != 0 {
			calls = []core.Kind{s.OneWay}
		}
		for _, kind := range calls {
			if err := c.Do(ctx, &core.Call{Kind: kind, Send: core.Slice(data), Recv: core.Slice(data), Root: root}); err != nil {
				return err
			}
			digest.Write(bytes)
		}
	}
	if s.OneWay != 0 && !s.Exits {
		fmt.Println("sent")
		_, _ = fmt.Scanln(new(string))
		if err := c.Destroy(); err != nil {
			return err
		}
	} else if !s.Exits {
		fmt.Println("sockets", sockets())
		if err := c.Do(ctx, &core.Call{Kind: core.Barrier}); err != nil {
			return err
		}
		if err := c.Destroy(); err != nil {
			return err
		}
	}
	fmt.Printf("done %x\n", digest.Sum(nil))
	return nil
}

func sockets() (count int) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + entry.Name()); strings.HasPrefix(target, "socket:") {
			count++
		}
	}
	return count
}
