package core

// This file has the calls for programs whose ranks are on several machines.

import (
	"goccl/core/internal/fault"
	"goccl/core/internal/monitor"
)

// AwaitDeliveries returns once the peers on other machines have all that this process has sent them, or are out of reach. [Comm.Destroy]
// does that too. So a program needs this only if it exits without destroying its communicators. No call may follow it.
func AwaitDeliveries() {
	leaveAllReducers()
	monitor.AwaitDeliveries()
}

// OfferAddress lets the other ranks reach one TCP address as this rank would, through [Comm.Tunnel]. It replaces any earlier offer.
func (c *Comm) OfferAddress(address string) error { return c.tunnel.Offer(address) }

// Tunnel returns a port on loopback that leads to the address which a rank has offered. It works wherever the ranks' own traffic does,
// and lasts as long as the communicator. It is slow, so it suits small messages, such as those of a key-value store.
func (c *Comm) Tunnel(rank int) (port int, err error) {
	if rank < 0 || rank >= c.Size() {
		return 0, fault.New(fault.InvalidArgument, "rank %d is not from 0 to %d", rank, c.Size()-1)
	}
	return c.tunnel.Open(rank)
}
