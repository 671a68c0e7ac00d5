package sched

// The self-test runs the real kernel: an all-reduce in each protocol, and one in place. So every rank stores to every other
// while that one polls, and loads from it too.

import (
	"time"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/kernels"
	"goccl/core/internal/plan"
	"goccl/core/internal/reduce"
	"goccl/internal/clock"
)

const (
	probeRounds = 4 // one more than the protocols
	probeWords  = 3 << 10
	probeBytes  = probeRounds * probeWords * 4

	// DefaultSelfTestLimit is far more than a self-test takes on GPUs that work.
	DefaultSelfTestLimit = 5 * time.Second

	advice = "PCIe access control (ACS) or the IOMMU may be in the way; NCCL_P2P_DISABLE=1 skips this test"
)

// Pattern is a word of a self-test's data.
func Pattern(rank, round, word int) uint32 {
	x := uint32(rank<<20|round<<16|word+1) * 0x9e3779b1
	return x ^ x>>15
}

// NoEnd is the error of a self-test that is past its limit.
func NoEnd(rank int, limit time.Duration) error {
	return fault.New(fault.CUDA, "the self-test between rank %d's GPU and its peers did not end within %v. %s", rank, limit, advice)
}

// WrongData is the error of a self-test whose result is wrong.
func WrongData(rank int) error {
	return fault.New(fault.CUDA, "the self-test between rank %d's GPU and its peers gave wrong data. %s", rank, advice)
}

func (c *endpoint) testQueues() (bool, error) { return c.selfTest(0, probeRounds-1) }

// testInPlace comes last: its kernel uses addresses that have crossed the links, so those must be known to carry data intact.
func (c *endpoint) testInPlace() (bool, error) { return c.selfTest(probeRounds-1, probeRounds) }

func (c *endpoint) selfTest(first, end int) (bool, error) {
	if !c.busySide {
		c.deadline = clock.Now().Add(c.SelfTestLimit)
		return false, c.launchProbes(first, end)
	}
	finished, err := c.sideFinished()
	switch {
	case err != nil:
		return false, err
	case !finished && clock.Now().After(c.deadline):
		return false, NoEnd(c.Rank, c.SelfTestLimit)
	case !finished || c.own.pinned.status.Stop.Load() != 0:
		return false, nil
	}
	for round := first; round < end; round++ {
		for word, got := range &c.own.pinned.probe[round] {
			for rank := range c.size {
				got -= Pattern(rank, round, word)
			}
			if got != 0 {
				return false, WrongData(c.Rank)
			}
		}
	}
	return true, nil
}

func (c *endpoint) launchProbes(first, end int) error {
	for round := range probeRounds {
		for word := range probeWords {
			c.own.pinned.probe[round][word] = Pattern(c.Rank, round, word)
		}
	}
	start, onHost := cuda.Ptr(c.arenaBytes-probeBytes), c.pinned+cuda.Ptr(unsafe.Offsetof(c.own.pinned.probe))
	err := c.GPU.Copy(c.side, c.own.arena+start, onHost, probeBytes)
	for round := first; round < end && err == nil; round++ {
		at := start + cuda.Ptr(round*probeWords*4)
		side := call.Side{First: call.Block{Addr: unsafe.Pointer(uintptr(c.own.arena + at)), Count: probeWords}}
		probe := &call.Call{Signature: call.Signature{Kind: call.AllReduce, Type: reduce.Uint32, Count: probeWords}, In: side, Out: side}
		protocol := kernels.Protocol(round) % kernels.Protocols
		if protocol == kernels.LL128 && !c.route.wholeLines {
			protocol = kernels.LL
		}
		algorithm := plan.Direct
		if protocol == kernels.LL && c.size <= kernels.MostHeld { // The kernel fuses its steps, in code that needs testing too.
			algorithm = plan.Butterfly
		}
		grid := c.fillArgument(probe, c.compile(c.shapeNamed(&probe.Signature, algorithm)), 1<<protocol)
		if round == probeRounds-1 {
			grid = max(grid, c.divide(probe))
			for rank, s := range c.ranks {
				c.argument.Offers[rank] = kernels.Offer{In: s.arenas[c.Rank] + at, Out: s.arenas[c.Rank] + at}
			}
			c.argument.Share.Offers = true
		}
		err = c.GPU.Launch(c.side, c.kernel, cuda.Grid{X: grid, Y: 1, Threads: kernels.PeerThreads}, kernels.Bytes(&c.argument))
	}
	if err != nil {
		return err
	}
	return inTurn(func() error { return c.GPU.Copy(c.side, onHost, c.own.arena+start, probeBytes) }, c.endSide)
}
