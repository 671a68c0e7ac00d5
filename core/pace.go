package core

// What it costs to watch and explain waiting calls must stay a small share of a core, though a process may have thousands of
// communicators that all wait, or all fail, at once. This file holds the limits that they share.

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"goccl/internal/clock"
)

// watchdogs counts those that are running.
var watchdogs atomic.Int64

// sharedInterval is how far apart each watchdog does something, if all of them together may do it once in the given time.
func sharedInterval(together time.Duration) time.Duration {
	return time.Duration(watchdogs.Load()) * together
}

// questionSlots has a value for each routine question that awaits its answer. A flood of them would delay heartbeats and news.
var questionSlots = make(chan struct{}, 64)

// askInTurn calls ask once there is a slot for its question, unless the communicator ends first.
func (c *Comm) askInTurn(ask func(context.Context)) {
	select {
	case questionSlots <- struct{}{}:
	case <-c.life.Done():
		return
	}
	defer func() { <-questionSlots }()
	ctx, cancel := clock.WithTimeout(c.life, askAtMost)
	defer cancel()
	ask(ctx)
}

// allowance limits how often the process does something that visits all of its communicators. It is a token bucket whose price
// grows with their number: with ten it allows 800 visits at once, and with 2,000 it allows four and then two a second.
type allowance struct {
	mu        sync.Mutex
	paidUntil time.Time
}

var explanations, familyWarnings, familyDumps allowance

// take reports whether the caller may go ahead.
func (a *allowance) take() bool {
	const pricePerComm, credit = 250 * time.Microsecond, 2 * time.Second
	living.Lock()
	price := time.Duration(len(living.comms)) * pricePerComm
	living.Unlock()

	a.mu.Lock()
	defer a.mu.Unlock()
	debt := max(time.Until(a.paidUntil), 0)
	if debt >= credit {
		return false
	}
	a.paidUntil = time.Now().Add(debt + price)
	return true
}
