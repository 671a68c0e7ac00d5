package chaos_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"goccl/core"
)

var calls = flag.Uint64("calls", 200_000, "how many calls must leave memory flat")

func join(rank, size int) (*core.Comm, error) {
	id, err := exchangeID(rank)
	if err != nil {
		return nil, err
	}
	return core.Init(context.Background(), id, rank, size, core.Config{})
}

func reduce(c *core.Comm, data []float32) error {
	return c.Do(context.Background(), &core.Call{Kind: core.AllReduce, Send: core.Slice(data), Recv: core.Slice(data)})
}

// loseRank runs one of four ranks. The victim fills 4 GiB and waits to be killed. The others print when they learned of
// the loss, and when they had recovered.
func loseRank(victim uint64, rank int) error {
	world, err := join(rank, 4)
	if err != nil {
		return err
	}
	if rank == int(victim) { // in small pages, which take the kernel longest to free
		memory, err := syscall.Mmap(-1, 0, 4<<30, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANONYMOUS)
		if err := errors.Join(err, syscall.Madvise(memory, syscall.MADV_NOHUGEPAGE)); err != nil {
			return err
		}
		for i := 0; i < len(memory); i += os.Getpagesize() {
			memory[i] = 1
		}
		fmt.Println("full")
		time.Sleep(time.Hour)
	}
	data := make([]float32, 1024)
	if err := reduce(world, data); err == nil {
		return errors.New("the loss went unnoticed")
	}
	knew := time.Now()
	c, _, err := shrink(context.Background(), world)
	if err != nil {
		return err
	}
	if err := reduce(c, data); err != nil {
		return err
	}
	fmt.Println(knew.UnixNano(), time.Now().UnixNano())
	return c.Destroy()
}

// BenchmarkRecovery reports the slowest survivor's time from a kill to its error, and from there to its next result.
func BenchmarkRecovery(b *testing.B) {
	times := map[string][]float64{}
	for trial := uint64(0); b.Loop(); trial++ {
		all := launch(b, "lose", trial%4, 4, nil)
		victim := all[trial%4]
		victim.output.Scan()
		killed := time.Now().UnixNano()
		must(b, victim.Process.Kill())
		var toError, toRecovery int64
		for _, p := range all {
			var knew, recovered int64
			if p == victim {
				continue
			}
			p.output.Scan()
			if err := p.Wait(); err != nil {
				b.Fatal(p.log.String())
			}
			_, err := fmt.Sscan(p.output.Text(), &knew, &recovered)
			must(b, err)
			toError, toRecovery = max(toError, knew-killed), max(toRecovery, recovered-knew)
		}
		victim.end()
		times["to-error"] = append(times["to-error"], float64(toError)/1e6)
		times["to-recovery"] = append(times["to-recovery"], float64(toRecovery)/1e6)
	}
	for name, all := range times {
		slices.Sort(all)
		b.ReportMetric(all[len(all)/2], "ms-"+name+"-median")
		b.ReportMetric(all[len(all)*99/100], "ms-"+name+"-p99")
	}
}

// soak prints its resident pages after a tenth of the calls, and after all.
func soak(calls uint64, rank int) error {
	c, err := join(rank, 2)
	if err != nil {
		return err
	}
	data := make([]float32, 1024)
	call := &core.Call{Kind: core.AllReduce, Send: core.Slice(data), Recv: core.Slice(data)}
	for i := uint64(1); i <= calls && err == nil; i++ {
		if i%1000 == 0 && rank == 0 { // The other rank then waits, and so records a late peer.
			time.Sleep(time.Millisecond)
		}
		err = c.Do(context.Background(), call)
		if i == calls/10 || i == calls {
			usage, _ := os.ReadFile("/proc/self/statm")
			fmt.Print(string(usage))
		}
	}
	return errors.Join(err, c.Destroy())
}

func TestMemoryStaysFlat(t *testing.T) {
	for rank, p := range launch(t, "soak", *calls, 2, nil) {
		var resident [2]int
		for i := range resident {
			p.output.Scan()
			_, err := fmt.Sscan(p.output.Text(), new(int), &resident[i])
			must(t, err)
			resident[i] *= os.Getpagesize() >> 10
		}
		// Go's heap grows to 4 MiB before its first collection.
		t.Logf("rank %d: %d KiB after %d calls, and %d KiB after %d", rank, resident[0], *calls/10, resident[1], *calls)
		if resident[1]-resident[0] > 8<<10 {
			t.Error("memory grows")
		}
	}
}
