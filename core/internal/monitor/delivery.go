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

// AwaitDeliveries is for a process that is about to exit without destroying its communicators.
func AwaitDeliveries() {
	onEveryMonitor((*Monitor).unconfirmed, (*Monitor).awaitDelivery)
	onEveryMonitor((*Monitor).remoteSenders, (*Monitor).announceExit)
}

// onEveryMonitor runs f at once for all those for which list has some ranks.
func onEveryMonitor(list func(*Monitor) []int, f func(*Monitor, []int)) {
	var waiting sync.WaitGroup
	for _, m := range monitors.Select(func(*member.View) bool { return true }) {
		if ranks := list(m); len(ranks) > 0 {
			waiting.Add(1)
			m.View.Go(func() {
				defer waiting.Done()
				f(m, ranks)
			})
		}
	}
	waiting.Wait()
}

func (m *Monitor) remoteSenders() []int {
	return filter(m.View.AllRanks(), func(rank int) bool {
		return m.Links.Received(rank) > 0 && m.View.Failure() == nil && !m.View.HasGone(rank)
	})
}

// announceExit spares the ranks a long wait for this one's answers. If they cannot dial its host, they would not see that it has exited.
func (m *Monitor) announceExit(ranks []int) {
	ctx, cancel := clock.WithTimeout(m.View.Life(), time.Second)
	defer cancel()
	q := &wire.Question{Kind: &wire.Question_Exiting{Exiting: new(wire.Empty)}}
	m.View.InParallel(len(ranks), func(i int) { m.View.Ask(ctx, ranks[i], q) })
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
		ctx, cancel := m.View.UntilFailure(m.View.Life())
		defer cancel()
		ctx, cancel = clock.WithTimeout(ctx, m.Heartbeat)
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
