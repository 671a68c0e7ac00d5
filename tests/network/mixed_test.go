package network_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"goccl/core"
	"goccl/internal/netns"
)

// Ranks overlap different calls, and post their receives at different times. One host runs the same calls strictly in order.
func TestRandomStartedCallsOnALongLinkGiveTheBitsOfOneHost(t *testing.T) {
	for seed, placement := range [][]int{{0, 1}, {0, 1, 2}, {0, 0, 1, 1, 2}} {
		t.Run(fmt.Sprint(placement), func(t *testing.T) {
			t.Parallel()
			h := simulate(t, netns.Config{Hosts: 3, Delay: 4 * time.Millisecond})
			here := job{script: script{Size: len(placement), Seed: uint64(seed + 1)}}
			apart := here
			for _, host := range placement {
				apart.hosts = append(apart.hosts, h[host])
			}
			if apart.ready(t).proceed().result(t) != here.ready(t).proceed().result(t) {
				t.Error("the bits differ")
			}
		})
	}
}

// mixer makes a script's random calls.
type mixer struct {
	*core.Comm
	shared, own *rand.Rand // all ranks draw the same numbers from the first
	started     []*core.Work
	buffers     [][]float32
}

func (m *mixer) newBuffer(elements int) []float32 {
	buffer := make([]float32, elements)
	for i := range buffer {
		buffer[i] = m.own.Float32() - 0.5
	}
	m.buffers = append(m.buffers, buffer)
	return buffer
}

func (m *mixer) length(most float64) int { return int(math.Pow(most, m.shared.Float64())) }

func (m *mixer) start(call core.Call) error {
	work, err := m.Start(&call)
	m.started = append(m.started, work)
	return err
}

func (m *mixer) waitForAll(ctx context.Context) error {
	for _, work := range m.started {
		if err := work.Wait(ctx); err != nil {
			return err
		}
	}
	m.started = nil
	return nil
}

// collectives take their buffers from a few, so that some must wait for others.
func (m *mixer) collectives(ctx context.Context) error {
	const most = 40_000
	var pool [][]float32
	for range 8 {
		pool = append(pool, m.newBuffer(most*m.Size()))
	}
	for range 120 {
		kind, count, picked := core.AllReduce+core.Kind(m.shared.IntN(9)), m.length(most), m.shared.Perm(len(pool))
		in, out := count, count
		if slices.Contains([]core.Kind{core.ReduceScatter, core.AllToAll, core.Scatter}, kind) {
			in *= m.Size()
		}
		if slices.Contains([]core.Kind{core.AllGather, core.AllToAll, core.Gather}, kind) {
			out *= m.Size()
		}
		call := core.Call{Kind: kind, Root: m.shared.IntN(m.Size()), Send: core.Slice(pool[picked[0]][:in]), Recv: core.Slice(pool[picked[1]][:out])}
		if err := m.start(call); err != nil {
			return err
		}
		if m.own.IntN(10) > 0 {
			continue
		}
		if err := m.waitForAll(ctx); err != nil {
			return err
		}
	}
	return m.waitForAll(ctx)
}

// messages are made by each rank in its own order of tags, which keeps the order within each tag.
func (m *mixer) messages(ctx context.Context) error {
	const tags = 3
	type message struct{ from, to, tag, count int }
	var all []message
	for range 80 {
		all = append(all, message{m.shared.IntN(m.Size()), m.shared.IntN(m.Size()), m.shared.IntN(tags), m.length(100_000)})
	}
	for _, turn := range m.own.Perm(2 * tags) {
		time.Sleep(time.Duration(m.own.IntN(8)) * time.Millisecond)
		for _, one := range all {
			var err error
			if turn == one.tag && one.from == m.Rank() {
				err = m.start(core.Call{Kind: core.Send, Root: one.to, Tag: one.tag, Send: core.Slice(m.newBuffer(one.count))})
			} else if turn == tags+one.tag && one.to == m.Rank() {
				err = m.start(core.Call{Kind: core.Recv, Root: one.from, Tag: one.tag, Recv: core.Slice(m.newBuffer(one.count))})
			}
			if err != nil {
				return err
			}
		}
	}
	return m.waitForAll(ctx)
}

func (s *script) mix(ctx context.Context, c *core.Comm) error {
	m := &mixer{Comm: c, shared: rand.New(rand.NewPCG(s.Seed, 0)), own: rand.New(rand.NewPCG(s.Seed, uint64(1+s.Rank)))}
	for _, part := range []func(context.Context) error{m.collectives, m.messages, m.messages} {
		if err := part(ctx); err != nil {
			return err
		}
	}
	digest, all := sha256.New(), make([]byte, sha256.Size*s.Size)
	for _, buffer := range m.buffers {
		digest.Write(unsafe.Slice((*byte)(unsafe.Pointer(&buffer[0])), 4*len(buffer)))
	}
	if err := c.Do(ctx, &core.Call{Kind: core.AllGather, Send: core.Slice(digest.Sum(nil)), Recv: core.Slice(all)}); err != nil {
		return err
	}
	fmt.Printf("done %x\n", all)
	return c.Destroy()
}
