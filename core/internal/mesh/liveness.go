package mesh

// Each process holds a liveness mutex in the memory that it shares with its peers. That is a robust mutex, which the kernel marks as
// soon as the process dies. The control plane would learn of the death too, but only after the kernel has freed the process's memory.

import (
	"sync"
	"time"

	"goccl/internal/clock"
	"goccl/transport"
)

// reportDelay lets a dying rank's last messages arrive over the control plane before its exit is reported. They may name an earlier
// cause.
const reportDelay = 20 * time.Millisecond

// liveness lists the meshes of an endpoint that want to hear of a peer's death.
type liveness struct {
	meshes sync.Map // of *Mesh
}

func (l *liveness) remove(m *Mesh) { l.meshes.Delete(m) }

// checkAll is called when a peer's mutex shows that it has died. It does not block.
func (l *liveness) checkAll() {
	for m := range l.meshes.Range {
		m.(*Mesh).CheckLiveness()
	}
}

// WatchLiveness has the deaths of the ranks in this one's domain reported from now on, and any that came earlier.
func (m *Mesh) WatchLiveness() {
	m.endpoint.liveness.meshes.Store(m, nil)
	m.CheckLiveness()
}

// CheckLiveness reports the ranks that have died and are not yet known to have gone. The endpoint can sleep on only so many mutexes,
// so the monitor calls it too.
func (m *Mesh) CheckLiveness() {
	m.WithLinks(func(links []transport.Link) {
		for _, rank := range m.nearby {
			if links[rank].Dead() && !m.ranks.HasGone(rank) {
				clock.AfterFunc(reportDelay, func() { m.ranks.ReportExit(rank) })
			}
		}
	})
}
