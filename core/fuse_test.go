package core

import (
	"errors"
	"testing"
	"time"
)

// Each stream prepares, and then reads, the buffer of the call on the other stream.
func TestAGroupIsOneOperationOnAllItsStreams(t *testing.T) {
	for _, hosts := range [][]int{{0, 0}, {0, 1}} {
		t.Run(map[int]string{0: "shared GPU", 1: "two hosts"}[hosts[1]], func(t *testing.T) {
			eachGPURank(t, connectGPURanks(t, hosts...), func(c gpuRank) error {
				c.OneQueue = false
				other := c
				other.stream = c.Stream()
				c.Process.Do(other.stream, func() { time.Sleep(20 * time.Millisecond) })
				first, a := other.ints(100, 1)
				second, b := c.ints(100, 2)
				var g Group
				err := errors.Join(g.Add(c.Comm, c.on(&Call{Kind: AllReduce, Send: a, Recv: a})),
					g.Add(c.Comm, other.on(&Call{Kind: AllReduce, Send: b, Recv: b})), g.Do(ctx))
				return errors.Join(err, other.wantAll(first, 2), c.wantAll(second, 4))
			})
		})
	}
}
