package monitor

// A call ends once its frames are with the kernel. If their connection is then reset, only this process can repeat them. So before it
// goes, it asks its peers whether they have them.

import (
	"context"
	"sync"
	"time"

	"goccl/core/internal/backoff"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/member"
	"goccl/internal/clock"
)

// silentFor is how long a peer has to answer. A reset may break the control plane's link too, which must then connect again.
const silentFor = 10 * time.Second

// AwaitDeliveries is for a process that is about to exit without destroying its communicators.
func AwaitDeliveries() {
	var waiting sync.WaitGroup
	for _, m := range monitors.Select(func(*member.View) bool { return true }) {
		if ranks := m.unconfirmed(); len(ranks) > 0 {
			waiting.Add(1)
			m.View.Go(func() {
				defer waiting.Done()
				m.awaitDelivery(ranks)
			})
		}
	}
	waiting.Wait()
}

// unconfirmed is empty for a communicator that has failed.
func (m *Monitor) unconfirmed() []int {
	return filter(m.View.AllRanks(), func(rank int) bool {
		_, some := m.Links.Unconfirmed(rank)
		return some && m.View.Failure() == nil && !m.View.HasGone(rank)
	})
}

// awaitDelivery returns once each of the ranks has all that was sent to it, or has gone, or is out of reach.
func (m *Monitor) awaitDelivery(ranks []int) {
	q := &wire.Question{Kind: &wire.Question_Received{Received: new(wire.Empty)}}
	ask := func(rank int) *wire.Answer {
		ctx, cancel := clock.WithTimeout(m.View.Life(), silentFor)
		defer cancel()
		return m.View.Ask(ctx, rank, q).Answer
	}
	m.View.InParallel(len(ranks), func(i int) {
		sent, _ := m.Links.Unconfirmed(ranks[i])
		var pace backoff.Backoff
		var received uint64
		for progressAt := clock.Now(); received < sent && clock.Since(progressAt) < max(m.Heartbeat, confirmWithin); {
			answer := ask(ranks[i])
			if answer == nil || m.Links.Err(ranks[i]) != nil {
				return
			}
			if answer.GetReceived() > received {
				received, progressAt = answer.GetReceived(), clock.Now()
			}
			m.Links.Confirm(ranks[i], received)
			if received < sent && !pace.Wait(context.Background()) {
				return
			}
		}
	})
}

// received takes in what has arrived first, since this rank may be in no call.
func (m *Monitor) received(from int) *wire.Answer {
	m.Calls.Host.TilesFrom(from)
	return &wire.Answer{Kind: &wire.Answer_Received{Received: m.Links.Received(from)}}
}
