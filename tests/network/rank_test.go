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
	Rounds     int           // negative is for ever
	OneWay     core.Kind     // Send or Broadcast: rank 0 only sends
	Marker     bool          // the data is text that a watcher can look for
	Exits      bool          // at once after its last call, without destroying the communicator
	Overlapped int           // it first starts so many small all-reduces, each with its number as text, and then waits for them
	Timed      bool          // it makes only all-reduces, of one buffer, and gives the seconds of each
	Late       time.Duration // how long the last rank pauses between those
	User       int
	Seed       uint64 // unless 0, it makes random calls
	NoLocking  bool   // it may lock no memory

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
	if url := os.Getenv("GOCCL_TEST_WORKER"); url != "" {
		fmt.Println("error", runWorker(url))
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
	// A simulated host has no name server, and torch's store would wait 10 s for each of its look-ups.
	_ = os.Setenv("RES_OPTIONS", "attempts:0")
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

	if s.Seed != 0 {
		return s.mix(ctx, c)
	}
	if s.Timed {
		return s.timeCalls(ctx, c)
	}
	if err := s.overlap(ctx, c); err != nil {
		return err
	}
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
	core.AwaitDeliveries()
	fmt.Printf("done %x\n", digest.Sum(nil))
	return nil
}

func numbered(call int) string { return fmt.Sprintf("this is overlapped call %04d", call) }

func (s *script) overlap(ctx context.Context, c *core.Comm) error {
	var started []*core.Work
	results := make([][]byte, s.Overlapped)
	for i := range results {
		results[i] = []byte(strings.Repeat(numbered(i), 8))
		work, err := c.Start(&core.Call{Kind: core.AllReduce, Op: core.Max, Send: core.Slice(results[i]), Recv: core.Slice(results[i])})
		if err != nil {
			return err
		}
		started = append(started, work)
	}
	for i, work := range started {
		if err := work.Wait(ctx); err != nil {
			return err
		}
		if string(results[i]) != strings.Repeat(numbered(i), 8) {
			return fmt.Errorf("call %d gave %q", i, results[i])
		}
	}
	return nil
}

func (s *script) timeCalls(ctx context.Context, c *core.Comm) error {
	data, sums := make([]float32, s.Elements), make([]float32, s.Elements)
	for i := range data {
		data[i] = float32(i % 1001)
	}
	for range s.Rounds {
		began := time.Now()
		if err := c.Do(ctx, &core.Call{Kind: core.AllReduce, Send: core.Slice(data), Recv: core.Slice(sums)}); err != nil {
			return err
		}
		fmt.Println("took", time.Since(began).Seconds())
		for i, sum := range sums {
			if sum != data[i]*float32(s.Size) {
				return fmt.Errorf("element %d is %v", i, sum)
			}
		}
		clear(sums)
		if s.Rank == s.Size-1 {
			time.Sleep(s.Late)
		}
	}
	fmt.Println("finished")
	_, _ = fmt.Scanln(new(string))
	return c.Destroy()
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
