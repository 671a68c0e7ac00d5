package message

import (
	"slices"
	"unsafe"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
)

// table shows a GPU's unfinished eager messages to the kernels of graphs, whose arguments cannot name them. It has no memory until the
// first capture. The device's lock guards it.
type table struct {
	pinned device.Pinned // a kernels.StartedTable
	listed []*message
	next   []*message // scratch space
}

// TableFor returns the table that a graph's kernel must read, or zero for an eager kernel. It needs a Session.
func TableFor(d *device.Device, graph *device.Graph) (_ cuda.Ptr, err error) {
	if graph == nil {
		return 0, nil
	}
	s := startedOn(d)
	if s.table.pinned.Addr == 0 {
		if s.table.pinned, err = d.Pins.Add(d.Context, int(unsafe.Sizeof(kernels.StartedTable{}))); err != nil {
			return 0, err
		}
		s.reap(d)
	}
	return s.table.pinned.Addr, nil
}

// update lists the oldest messages that can move. That includes joined ones, since a join may be queued behind a replay.
func (t *table) update(started []*message) {
	if t.pinned.Addr == 0 {
		return
	}
	t.next = slices.Delete(t.next, 0, len(t.next))
	for _, m := range started {
		if m.graph == nil && m.connected() && len(t.next) < kernels.MostInTable {
			t.next = append(t.next, m)
		}
	}
	if !slices.Equal(t.next, t.listed) {
		t.listed, t.next = t.next, t.listed
		device.At[kernels.StartedTable](t.pinned).Rewrite(func(room []kernels.Message) int {
			list(room, nil, t.listed)
			return len(t.listed)
		})
	}
}
