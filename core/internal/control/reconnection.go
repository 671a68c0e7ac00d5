package control

import (
	"crypto/rand"
	"encoding/hex"
	"time"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
	"goccl/internal/handshake"
)

// Reconnection lets ranks that have left a group meet again at any addresses, through a place that they need not trust. Its
// notice is a unique id in hexadecimal, with a salt where the secret would be.
type Reconnection struct{ root handshake.Secret }

// Reconnection is the same on every rank.
func (g *Group) Reconnection() Reconnection { return Reconnection{g.job.secret.Derive("reunion", nil)} }

// Key names the reconnection, and reveals nothing.
func (r Reconnection) Key() string {
	name := r.root.Name()
	return hex.EncodeToString(name[:])
}

// Host serves a rendezvous from this process.
func (r Reconnection) Host(settings config.Settings) (m *Rendezvous, notice string, err error) {
	var salt handshake.Secret
	_, _ = rand.Read(salt[:]) // documented never to fail
	m = &Rendezvous{Secret: r.root.Derive("meeting", salt[:])}
	err = thisProcess.withNode(settings, func(n *node) {
		j := n.job(m.Secret)
		n.host(j, settings.InitTimeout)
		m.at, m.done = n.self, func() {
			n.locked(func() {
				if r := j.rendezvous; r != nil { // or a notice that outlasts this try would lead the next one here
					n.decide(j, r, func() { r.fail(fault.New(fault.RankLost, "rank 0 gave up")) })
					n.abandon(j)
				}
			})
			n.awaitStopped()
		}
		id := makeID(plainVersion, salt, n.self)
		notice = hex.EncodeToString(id[:])
	})
	return m, notice, err
}

// Open returns the rendezvous that a notice announces.
func (r Reconnection) Open(notice string) (*Rendezvous, error) {
	text, err := hex.DecodeString(notice)
	if err != nil || len(text) != len(ID{}) || ID(text).Check() != nil {
		return nil, fault.New(fault.System, "its entry for this communicator was not written by this release of goccl")
	}
	salt := ID(text).random()
	return &Rendezvous{Secret: r.root.Derive("meeting", salt[:]), at: ID(text).endpoint()}, nil
}

// abandon forgets a rendezvous at which nobody waits for the outcome.
func (n *node) abandon(j *job) {
	if r := j.rendezvous; r != nil && (r.present == 0 || r.outcome != nil && !r.succeeded()) {
		n.forget(j)
	}
}

// CloseIdle makes this process's unused ids invalid, and reports whether its last socket has closed within the limit.
func CloseIdle(limit time.Duration) bool {
	timeout := clock.NewTimer(limit)
	defer timeout.Stop()
	for _, n := range thisProcess.allNodes() {
		n.locked(func() {
			for _, j := range n.jobs {
				n.abandon(j)
			}
		})
		select {
		case <-n.stopped:
		case <-timeout.C:
			return false
		}
	}
	return true
}
