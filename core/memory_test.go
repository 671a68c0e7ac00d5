package core

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"
)

func sharedBytes(t testing.TB, size int) []byte {
	addr, err := AllocHost(size)
	if err != nil {
		panic(err)
	}
	t.Cleanup(func() { _ = FreeHost(addr) })
	return unsafe.Slice((*byte)(addr), size)
}

// shareSome puts the buffers of no rank, of all, or of some in shared memory.
func (tr *trial) shareSome(t testing.TB, rng *rand.Rand) *trial {
	ranks := [...]uint64{0, ^uint64(0), rng.Uint64()}[rng.IntN(3)]
	tr.place = func(rank int, memory []byte) []byte {
		if ranks>>rank&1 == 0 {
			return memory
		}
		return append(sharedBytes(t, len(memory))[:0], memory...)
	}
	return tr
}

// sharingPair returns two ranks, and for each some shared memory that is full of ones and that the other has mapped.
func sharingPair(t *testing.T, size int) ([]*Comm, [2][]byte) {
	data := [2][]byte{sharedBytes(t, size), sharedBytes(t, size)}
	comms := connect(t, 2)
	each(t, comms, func(c *Comm) error {
		own := typed(data[c.Rank()], Uint8)
		err := doAll(c, sum(own), sum(own), broadcast(own, 0), broadcast(own, 1))
		copy(data[c.Rank()], repeated([]byte{1}, size))
		return err
	})
	return comms, data
}

// Ordinary memory would be copied to the link's slots, which have room for all of it.
func TestACallIsCompleteOnlyOnceItsSharedBufferHasBeenRead(t *testing.T) {
	comms, data := sharingPair(t, 256<<10)
	work, err := comms[0].Start(broadcast(typed(data[0], Uint8), 0))
	if err != nil {
		t.Fatal(err)
	}
	time.Sleep(50 * time.Millisecond)
	if waiting := unfinished(comms[0]); work.Done() || len(waiting) != 1 || !slices.Equal(waiting[0].Peers, []int{1}) {
		t.Fatalf("the root waits for %v", waiting)
	}
	got := make([]byte, 256<<10)
	if err := errors.Join(comms[1].Do(ctx, broadcast(Slice(got), 0)), work.Wait(ctx)); err != nil || !bytes.Equal(got, data[0]) {
		t.Errorf("got %v and %v", got[:4], err)
	}
}

func TestAFailedCallsSharedBufferIsNeitherUsedNorWritten(t *testing.T) {
	for _, kind := range []Kind{AllReduce, Broadcast, Reduce, AllGather} {
		t.Run(kind.String(), func(t *testing.T) {
			comms, data := sharingPair(t, 256<<10)
			callOf := func(rank int) *Call {
				made := &Call{Kind: kind, Send: typed(data[rank], Uint8), Recv: typed(data[rank], Uint8)}
				if kind == AllGather {
					made.Recv = Slice(make([]byte, 2*len(data[rank])))
				} else if kind == Reduce {
					made.Root = 1
				}
				return made
			}
			work, err := comms[0].Start(callOf(0))
			if err != nil {
				t.Fatal(err)
			}
			time.Sleep(20 * time.Millisecond)
			comms[0].host.Abort() // so that rank 1 hears nothing of it
			if work.Wait(ctx) == nil {
				t.Fatal("the call has succeeded")
			}
			copy(data[0], repeated([]byte{9}, len(data[0])))
			late := callOf(1)
			late.Timeout = 100 * time.Millisecond
			if comms[1].Do(ctx, late) == nil {
				t.Error("rank 1 has got a result from a buffer that had been reused")
			}
			if bytes.Count(data[0], []byte{9}) != len(data[0]) {
				t.Error("the buffer was written after its call had ended")
			}
		})
	}
}

// One rank aborts at some moment, and at once reuses its buffer. The other must get the right result, or an error.
func TestAbortsInTheMiddleOfCallsOnSharedMemory(t *testing.T) {
	rng := rand.New(rand.NewPCG(4, 4))
	for round := range 12 {
		t.Run(fmt.Sprint(round), func(t *testing.T) {
			const size = 4 << 20
			comms, data := sharingPair(t, size)
			delay := time.Duration(rng.IntN(3000)) * time.Microsecond
			errs := parallel(2, func(rank int) error {
				own := typed(data[rank], Uint8)
				made := []*Call{send(own, 1, 0), receive(own, 0, 0)}[rank]
				if round%2 == 0 {
					made = &Call{Kind: AllReduce, Op: Max, Send: own, Recv: own}
				}
				if rank == 0 {
					defer time.AfterFunc(delay, comms[0].host.Abort).Stop()
					defer comms[0].Abort() // Only this tells rank 1.
				}
				for comms[rank].Do(ctx, made) == nil {
					if rank == 1 && bytes.Count(data[1], []byte{1}) != size {
						comms[1].Abort()
						return errors.New("a call succeeded with a wrong result")
					}
				}
				copy(data[rank], repeated([]byte{9}, size))
				return nil
			})
			if err := errors.Join(errs...); err != nil || bytes.Count(data[0], []byte{9}) != size {
				t.Errorf("%v; %d bytes were written late", err, size-bytes.Count(data[0], []byte{9}))
			}
		})
	}
}

func TestMessagesFromSharedMemory(t *testing.T) {
	const n = 3
	rng := rand.New(rand.NewPCG(5, 5))
	comms := connect(t, n)
	for range 10 {
		sizes := []int{rng.IntN(3 << 20), rng.IntN(20_000), rng.IntN(300_000)}
		each(t, comms, func(c *Comm) error {
			from, to := (c.Rank()+n-1)%n, (c.Rank()+1)%n
			message := func(rank, tag int) []byte { return repeated([]byte{byte(rank), byte(tag), 7}, sizes[tag]) }
			var calls []*Call
			var sent, got [][]byte
			for tag, size := range sizes {
				sent, got = append(sent, append(sharedBytes(t, size+1)[:0], message(c.Rank(), tag)...)), append(got, make([]byte, size))
				calls = slices.Concat([]*Call{send(Slice(sent[tag]), to, tag)}, calls, []*Call{receive(Slice(got[tag]), from, tag)})
			}
			err := doGroup(c, calls...)
			for tag := range sizes {
				clear(sent[tag])
				if err == nil && !bytes.Equal(got[tag], message(from, tag)) {
					err = fmt.Errorf("message %d differs", tag)
				}
			}
			return err
		})
	}
}

// The monitor fails a call that is still listed when its peer has gone.
func TestASendThatHasBeenReadNoLongerWaitsForItsPeer(t *testing.T) {
	comms, data := sharingPair(t, 256<<10)
	for range 200 {
		work, err := comms[0].Start(send(typed(data[0], Uint8), 1, 0))
		if err = errors.Join(err, comms[1].Do(ctx, receive(typed(data[1], Uint8), 0, 0))); err != nil {
			t.Fatal(err)
		}
		if waiting := unfinished(comms[0]); len(waiting) > 0 || work.Wait(ctx) != nil {
			t.Fatalf("it waits: %v", waiting)
		}
	}
}

func TestHostAllocationsAreChecked(t *testing.T) {
	_, err := AllocHost(0)
	wantError(t, err, ErrInvalidArgument, "0 bytes")
	_, err = AllocHost(1 << 55)
	wantError(t, err, ErrSystem, "cannot allocate")
	wantError(t, FreeHost(unsafe.Pointer(&sharedBytes(t, 1<<20)[1])), ErrInvalidArgument, "not host memory that goccl has allocated")
}
