package core_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"goccl/core"
)

// Ranks are usually processes; here they are goroutines.
func Example() {
	id, err := core.NewUniqueID()
	if err != nil {
		log.Fatal(err)
	}
	data := [][]float32{{1, 2, 3, 4}, {5, 6, 7, 8}, {9, 0, 1, 2}, {3, 4, 5, 6}}
	var ranks sync.WaitGroup
	for rank := range data {
		ranks.Go(func() {
			comm, err := core.Init(context.Background(), id, rank, len(data), core.Config{})
			if err != nil {
				log.Fatal(err)
			}
			buffer := core.Slice(data[rank])
			err = comm.Do(context.Background(), &core.Call{Kind: core.AllReduce, Op: core.Sum, Send: buffer, Recv: buffer})
			if err != nil {
				log.Fatal(err)
			}
			if err := comm.Destroy(); err != nil {
				log.Fatal(err)
			}
		})
	}
	ranks.Wait()
	fmt.Println(data[0], data[3])
	// Output: [18 12 16 20] [18 12 16 20]
}

// Under torchrun, mpirun or srun, each process is a rank. Here no launcher has spoken, so there is one.
func ExampleInitFromEnv() {
	comm, err := core.InitFromEnv(context.Background(), core.Config{Name: "world"})
	if err != nil {
		log.Fatal(err)
	}
	defer comm.Destroy() //nolint:errcheck // an example
	fmt.Println("rank", comm.Rank(), "of", comm.Size())
	// Output: rank 0 of 1
}

// Rank 0 gives up, and the other two go on without it.
func ExampleComm_Shrink() {
	ctx := context.Background()
	id, _ := core.NewUniqueID()
	var ranks sync.WaitGroup
	for rank := range 3 {
		ranks.Go(func() {
			comm, err := core.Init(ctx, id, rank, 3, core.Config{})
			if err != nil {
				log.Fatal(err)
			}
			defer comm.Destroy() //nolint:errcheck // an example
			if rank == 0 {
				return
			}
			failed, _ := comm.FailedRanks(ctx)
			if smaller, err := comm.Shrink(ctx, failed, core.Config{}); err == nil {
				fmt.Println("without", failed, "there are", smaller.Size())
				_ = smaller.Destroy()
			}
		})
	}
	ranks.Wait()
	// Output:
	// without [0] there are 2
	// without [0] there are 2
}

// Rank 0 writes into rank 1's memory. One goroutine stands for both here, once they have joined and registered.
func ExampleComm_RegisterWindow() {
	ctx := context.Background()
	id, _ := core.NewUniqueID()
	var comms [2]*core.Comm
	var windows [2]*core.Window
	var memory [2][4]int32
	var ranks sync.WaitGroup
	for rank := range comms {
		ranks.Go(func() {
			var err error
			if comms[rank], err = core.Init(ctx, id, rank, 2, core.Config{}); err == nil {
				windows[rank], err = comms[rank].RegisterWindow(ctx, core.Slice(memory[rank][:]))
			}
			if err != nil {
				log.Fatal(err)
			}
		})
	}
	ranks.Wait()
	put := core.Call{Kind: core.PutSignal, Send: core.Slice([]int32{7, 8}), Root: 1, Window: windows[0], Offset: 4}
	err := errors.Join(comms[0].Do(ctx, &put), comms[1].Do(ctx, &core.Call{Kind: core.WaitSignal, Root: 0}))
	fmt.Println(memory[1], errors.Join(err, comms[0].Destroy(), comms[1].Destroy()))
	// Output: [0 7 8 0] <nil>
}

// onRanks runs a goroutine for each rank of a new communicator.
func onRanks(size int, body func(*core.Comm) error) {
	id, _ := core.NewUniqueID()
	var ranks sync.WaitGroup
	for rank := range size {
		ranks.Go(func() {
			comm, err := core.Init(context.Background(), id, rank, size, core.Config{})
			if err == nil {
				err = errors.Join(body(comm), comm.Destroy())
			}
			if err != nil {
				log.Fatal(err)
			}
		})
	}
	ranks.Wait()
}

// Each rank of a ring sends to the next while it receives from the one before.
func ExampleGroup() {
	var received [3]int32
	onRanks(3, func(comm *core.Comm) error {
		var g core.Group
		rank := comm.Rank()
		return errors.Join(
			g.Add(comm, &core.Call{Kind: core.Send, Send: core.Slice([]int32{int32(rank)}), Root: (rank + 1) % 3}),
			g.Add(comm, &core.Call{Kind: core.Recv, Recv: core.Slice(received[rank : rank+1]), Root: (rank + 2) % 3}),
			g.Do(context.Background()))
	})
	fmt.Println(received)
	// Output: [2 0 1]
}

// Even and odd ranks part.
func ExampleComm_Split() {
	var sizes [5]int
	onRanks(5, func(comm *core.Comm) error {
		part, err := comm.Split(context.Background(), comm.Rank()%2, comm.Rank(), core.Config{})
		if err != nil {
			return err
		}
		sizes[comm.Rank()] = part.Size()
		return part.Destroy()
	})
	fmt.Println(sizes)
	// Output: [3 2 3 2 3]
}

// Two ranks take in a third, which joins as it would any communicator.
func ExampleComm_Grow() {
	ctx := context.Background()
	id, _ := core.NewUniqueID() // of the larger communicator
	data := [][]int32{{1}, {2}, {4}}
	sum := func(larger *core.Comm) error {
		buffer := core.Slice(data[larger.Rank()])
		err := larger.Do(ctx, &core.Call{Kind: core.AllReduce, Op: core.Sum, Send: buffer, Recv: buffer})
		return errors.Join(err, larger.Destroy())
	}
	var newcomer sync.WaitGroup
	newcomer.Go(func() {
		larger, err := core.Init(ctx, id, 2, 3, core.Config{})
		if err == nil {
			err = sum(larger)
		}
		if err != nil {
			log.Fatal(err)
		}
	})
	onRanks(2, func(comm *core.Comm) error {
		larger, err := comm.Grow(ctx, &id, 3, core.Config{})
		if err != nil {
			return err
		}
		return sum(larger)
	})
	newcomer.Wait()
	fmt.Println(data)
	// Output: [[7] [7] [7]]
}

// With more than one rank, NCCL_CHECKPOINT_KVS_PATH says where they meet again.
func ExamplePrepareCheckpoint() {
	ctx := context.Background()
	comm, err := core.InitFromEnv(ctx, core.Config{})
	if err == nil {
		err = core.PrepareCheckpoint(ctx, comm)
	}
	if err != nil {
		log.Fatal(err)
	}
	// Here the process can be saved and moved.
	restored, err := core.RestoreCheckpoint(ctx, comm)
	if err != nil {
		log.Fatal(err)
	}
	comm = restored[0]
	fmt.Println(comm.Do(ctx, &core.Call{Kind: core.Barrier}), comm.Destroy())
	// Output: <nil> <nil>
}
