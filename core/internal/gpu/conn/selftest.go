package conn

// A driver can report peer access that does not work. So a kernel stores a pattern in the peer's memory and loads it back, and then the
// peer looks for it there. No kernel of the test waits, so it needs no time limit, and ranks may share GPUs in any way.

import (
	"encoding/binary"
	"fmt"
	"slices"

	"goccl/core/internal/cuda"
	"goccl/core/internal/gpu/device"
	"goccl/core/internal/gpu/kernels"
)

const probeBytes = 4 << 10

// selfTest is one rank's side of a pair's.
type selfTest struct {
	inbox   device.Region // the peer stores to its start; a word of zero follows
	pinned  device.Pinned // a pattern to store, and then one that has been loaded
	ended   cuda.Event
	running bool
}

func pattern(rank int) (bytes []byte) {
	for word := range probeBytes / 4 {
		x := uint32(rank<<16|word+1) * 0x9e3779b1
		bytes = binary.LittleEndian.AppendUint32(bytes, x^x>>15)
	}
	return bytes
}

func wrongData(rank, peer int) decision {
	return decision{fmt.Sprintf("the self-test between the GPUs of rank %d and rank %d gave wrong data. "+
		"PCIe access control (ACS) or the IOMMU may be in the way; NCCL_P2P_DISABLE=1 skips this test", rank, peer), true}
}

// prepare reports whether the peer may be told of the inbox.
func (t *selfTest) prepare(s *Set) (ready bool, err error) {
	d := s.comm.Device()
	if t.inbox.Addr == 0 && !s.NoP2P {
		if t.inbox, err = s.Pool.Take(d, probeBytes+8); err != nil {
			return false, err
		}
	}
	return t.inbox.Ready(d)
}

func (t *selfTest) storeTo(s *Set, theirInbox cuda.Ptr) (err error) {
	d := s.comm.Device()
	if t.pinned, err = s.comm.TakePinned(2 * probeBytes); err != nil {
		return err
	}
	if t.ended, err = d.NewEvent(); err != nil {
		return err
	}
	copy(t.pinned.Memory, pattern(s.comm.Rank))
	return t.enqueue(d, [2]cuda.Ptr{t.pinned.Addr, theirInbox}, [2]cuda.Ptr{theirInbox, t.pinned.Addr + probeBytes})
}

func (t *selfTest) readInbox(s *Set) error {
	return t.enqueue(s.comm.Device(), [2]cuda.Ptr{t.inbox.Addr, t.pinned.Addr + probeBytes})
}

// enqueue has a kernel make each copy, from its first address to its second.
func (t *selfTest) enqueue(d *device.Device, copies ...[2]cuda.Ptr) error {
	stream, err := d.ShortStream()
	if err != nil {
		return err
	}
	d.Batch.Start(stream, device.Gate{Decision: t.inbox.Addr + probeBytes, Refusal: 1})
	for _, addrs := range copies {
		d.Batch.Add(kernels.Copy, probeBytes, 1, addrs[:]...)
		if err := d.Batch.Flush(); err != nil {
			return err
		}
	}
	t.running = true
	return d.Record(stream, t.ended, false)
}

// result reports whether the copies have run, and whether they have loaded a rank's pattern.
func (t *selfTest) result(d *device.Device, rank int) (ended, right bool, err error) {
	ended, err = d.Reached(t.ended)
	if !ended {
		return false, false, err
	}
	t.running = false
	return true, slices.Equal(t.pinned.Memory[probeBytes:], pattern(rank)), nil
}

func (t *selfTest) isRunning(d *device.Device) bool {
	if t.running {
		ended, err := d.Reached(t.ended)
		t.running = !ended && err == nil // A lost context runs nothing more.
	}
	return t.running
}

func (t *selfTest) free(gpu cuda.Context) {
	if t.ended != 0 {
		_ = gpu.DestroyEvent(t.ended)
	}
}
