package footprint

import (
	"context"
	"fmt"
	"log"
	"os"
	"runtime"
	"strconv"
	"testing"

	"goccl/core"
)

// asRank as its first argument makes this program one of TestManyGroups's ranks.
const asRank = "rank"

func TestMain(m *testing.M) {
	switch args := os.Args[1:]; {
	case len(args) == 3 && args[0] == asRank:
		keepGroups(must(strconv.Atoi(args[1])), must(strconv.Atoi(args[2])))
	case len(args) == 5 && args[0] == asGrowingRank:
		grow(args[1], must(strconv.Atoi(args[2])), must(strconv.Atoi(args[3])))
	default:
		os.Exit(m.Run())
	}
}

// joinWorld prints an id and joins the one that it reads.
func joinWorld(rank, size int) *core.Comm {
	var id core.UniqueID
	if rank == 0 {
		id = must(core.NewUniqueID())
	}
	fmt.Printf("%x\n", id[:])
	var read []byte
	must(fmt.Scanf("%x\n", &read))
	return must(core.Init(context.Background(), core.UniqueID(read), rank, size, core.Config{}))
}

// keepGroups reads lines such as "abort 20". For each it makes and uses groups until it has so many, or ends the surplus in that way.
func keepGroups(rank, size int) {
	ctx, world := context.Background(), joinWorld(rank, size)
	var groups []*core.Comm
	values := make([]int32, 32<<10)
	for ending, wanted := "", 0; ; {
		if _, err := fmt.Scanln(&ending, &wanted); err != nil {
			return
		}
		for len(groups) < wanted {
			group := must(world.Split(ctx, 0, rank, core.Config{}))
			values[0] = 1
			check(group.Do(ctx, &core.Call{Kind: core.AllReduce, Send: core.Slice(values), Recv: core.Slice(values)}))
			groups = append(groups, group)
			if values[0] != int32(size) {
				log.Fatalf("the sum is %d", values[0])
			}
		}
		for i, group := range groups[wanted:] {
			if ending == "abort" {
				group.Abort()
			}
			check(group.Destroy())
			groups[wanted+i] = nil
		}
		groups = groups[:wanted]

		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		fmt.Println(runtime.NumGoroutine(), memory.HeapAlloc, memory.TotalAlloc)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
