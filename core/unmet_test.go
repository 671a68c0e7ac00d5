package core

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"goccl/core/internal/monitor"
)

func TestDestroyEndsCUDAMessagesThatNobodyMatches(t *testing.T) {
	for _, hosts := range [][]int{{0, 0}, {0, 1}} {
		for _, kind := range []Kind{Send, Recv} {
			t.Run(fmt.Sprint(kind, " to host ", hosts[1]), func(t *testing.T) {
				eachGPURank(t, connectGPURanks(t, hosts...), func(c gpuRank) error {
					_, data := c.ints(1<<20, 1)
					if _, err := c.Start(c.on(&Call{Kind: kind, Send: data, Recv: data, Root: 1 - c.Rank()})); err != nil {
						return err
					}
					if err := c.Destroy(); !errors.Is(err, ErrMismatch) {
						return fmt.Errorf("rank %d: %w", c.Rank(), err)
					}
					return nil
				})
			})
		}
	}
}

// Both ranks are destroying the communicator while one's stream is held up.
func TestDestroyWaitsForMatchedCUDAMessages(t *testing.T) {
	for _, hosts := range [][]int{{0, 0}, {0, 1}} {
		t.Run(fmt.Sprint("host ", hosts[1]), func(t *testing.T) {
			eachGPURank(t, connectGPURanks(t, hosts...), func(c gpuRank) error {
				if c.Rank() == 0 {
					c.Process.Do(c.stream, func() { time.Sleep(monitor.ReceiveWithin + 3*monitor.Interval) })
				}
				values, data := c.ints(1<<18, int32(c.Rank()))
				_, err := c.Start(c.on(&Call{Kind: []Kind{Send, Recv}[c.Rank()], Send: data, Recv: data, Root: 1 - c.Rank()}))
				err = errors.Join(err, c.Destroy())
				if err == nil && slices.Max(values) != 0 {
					return errors.New("the message did not arrive")
				}
				return err
			})
		})
	}
}
