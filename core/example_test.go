package core_test

import (
	"context"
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
