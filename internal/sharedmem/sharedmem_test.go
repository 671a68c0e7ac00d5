package sharedmem

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func allocate(t *testing.T, size int) []byte {
	t.Helper()
	addr, err := Alloc(size)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { Free(addr) })
	return unsafe.Slice((*byte)(addr), size)
}

// asPeer returns the same bytes as another process would see them.
func asPeer(t *testing.T, data []byte) []byte {
	t.Helper()
	offset, ok := Locate(unsafe.Pointer(&data[0]), len(data))
	if !ok {
		t.Fatal("the memory is not in the heap")
	}
	view, err := NewView(heap.file)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(view.Close)
	view.Grow(offset + len(data))
	return unsafe.Slice((*byte)(view.At(offset)), len(data))
}

func fill(data []byte, value byte) { copy(data, bytes.Repeat([]byte{value}, len(data))) }

func TestAPeerReadsAndWritesTheMemory(t *testing.T) {
	first, second := allocate(t, 1<<20), allocate(t, 300_001)
	fill(first, 1)
	fill(asPeer(t, second[1000:]), 2)
	if bytes.Count(asPeer(t, first), []byte{1}) != len(first) || bytes.IndexByte(second, 2) != 1000 || second[len(second)-1] != 2 {
		t.Error("the two mappings differ")
	}
	for name, addr := range map[string]*byte{"past its end": &first[len(first)-9], "ordinary": new(byte), "small": &allocate(t, 100)[0]} {
		if _, ok := Locate(unsafe.Pointer(addr), 10); ok {
			t.Errorf("memory that is %s was found", name)
		}
	}
}

func TestFreedMemoryIsFreeThoughAPeerHasItMapped(t *testing.T) {
	file, release, err := Open()
	if err != nil {
		t.Fatal(err)
	}
	used := func() int64 {
		var stat unix.Stat_t
		if err := unix.Fstat(file.FD, &stat); err != nil {
			t.Fatal(err)
		}
		return stat.Blocks * 512
	}
	data := allocate(t, 8<<20)
	fill(asPeer(t, data), 1)
	before, addr := used(), unsafe.Pointer(&data[0])
	freed := Free(addr)
	held := func() int {
		heap.mu.Lock()
		defer heap.mu.Unlock()
		return heap.holders
	}
	for deadline := time.Now().Add(30 * time.Second); held() > 1 && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	if !freed || before < 8<<20 || used() != 0 || Free(addr) {
		t.Errorf("the heap had %d bytes, and has %d", before, used())
	}
	release()
	if held() != 0 || InUse() {
		t.Error("the file is still held")
	}
}

func TestAPeersWritesDoNotReachDetachedPages(t *testing.T) {
	allocate(t, 1<<20) // keeps the file
	data := allocate(t, 1<<20)
	offset, _ := Locate(unsafe.Pointer(&data[0]), 1)
	peer := asPeer(t, data)
	fill(data, 1)
	for _, at := range []int{100, 50_000} { // The second overlaps the first, which must keep what was written meanwhile.
		if err := Detach(unsafe.Pointer(&data[at]), 70_000); err != nil {
			t.Fatal(err)
		}
		data[60_000]++
		fill(peer[at:][:70_000], 9)
	}
	if data[60_000] != 3 || bytes.Count(data[:70_100], []byte{1}) != 70_099 || bytes.Contains(data, []byte{9}) {
		t.Error("the memory has changed")
	}
	if _, ok := Locate(unsafe.Pointer(&data[900_000]), 1); ok {
		t.Error("the allocation is still offered to peers")
	}
	Free(unsafe.Pointer(&data[0]))
	if again, _ := Locate(unsafe.Pointer(&allocate(t, 1<<20)[0]), 1); again == offset {
		t.Error("a range was reused, though a peer may still write to it")
	}
}

func TestFreedMemoryIsReusedWithoutRaisingThePeak(t *testing.T) {
	first := allocate(t, 3<<20)
	first[0] = 7
	Free(unsafe.Pointer(&first[0]))
	again := allocate(t, 3<<20)
	if again[0] != 7 {
		t.Error("the pages are new")
	}
	Free(unsafe.Pointer(&again[0]))
	allocate(t, 64<<20)
	heap.mu.Lock()
	defer heap.mu.Unlock()
	if len(heap.kept) > 0 {
		t.Error("it is still kept")
	}
}

func TestLimits(t *testing.T) {
	if _, err := Alloc(1 << 55); err == nil {
		t.Error("32 PiB were allocated")
	}
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_FSIZE, &limit); err != nil {
		t.Fatal(err)
	}
	_ = unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 1 << 20, Max: limit.Max})
	data := allocate(t, 2<<20)
	_ = unix.Setrlimit(unix.RLIMIT_FSIZE, &limit)
	fill(data, 1)
	if _, ok := Locate(unsafe.Pointer(&data[0]), 1); ok {
		t.Error("the heap has passed the limit on a file's size")
	}
}

func TestRangesTakeTheLowestThatFits(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	var r ranges
	var taken []span
	model := make([]byte, 1<<16) // 1 where it is taken
	for range 5000 {
		if len(taken) > rng.IntN(60) {
			i := rng.IntN(len(taken))
			r.give(taken[i].start, taken[i].end-taken[i].start)
			clear(model[taken[i].start:taken[i].end])
			taken = slices.Delete(taken, i, i+1)
			continue
		}
		size := 1 + rng.IntN(20)
		start, _ := r.take(size, func(int) error { return nil })
		if want := bytes.Index(model, make([]byte, size)); start != want || start+size > r.size {
			t.Fatalf("got %d of %d for %d, want %d", start, r.size, size, want)
		}
		fill(model[start:][:size], 1)
		taken = append(taken, span{start, start + size})
	}
}
