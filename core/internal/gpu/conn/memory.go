package conn

// This file lets a rank's kernels reach the memory that a peer has named in a note.

import (
	"sync"

	"goccl/core/internal/cuda"
	"goccl/core/internal/fault"
	"goccl/core/internal/gpu/device"
	"goccl/internal/random"
)

// location is a region of a rank's pool.
type location struct {
	device.PeerMemory
	Addr cuda.Ptr // in the owner's process
	Pool uint64   // names the pool to the ranks of that process
}

type mappingKey struct {
	rank int
	base cuda.Ptr
}

func (s *Set) locate(r device.Region, reader int) (location, error) {
	memory, err := r.Export(s.comm.Device(), s.comm.Local(reader))
	return location{memory, r.Addr, s.poolRefs.name()}, err
}

// reach maps a rank's region, for as long as the communicator lasts.
func (s *Set) reach(rank int, at location) (cuda.Ptr, error) {
	key := mappingKey{rank, at.Base}
	if s.mappings[key] == nil {
		if at.Local && !s.poolRefs.acquire(at.Pool) {
			return 0, fault.New(fault.CUDA, "rank %d has freed its memory", rank)
		}
		mapping, err := device.Map(s.comm.Device().Context, at.PeerMemory)
		if err != nil {
			return 0, fault.Wrap(fault.CUDA, err, "rank %d cannot map the memory of rank %d", s.comm.Rank, rank)
		}
		s.mappings[key] = &mapping
	}
	return s.mappings[key].Addr + at.Addr - at.Base, nil
}

// pin takes over mapped host memory.
func (s *Set) pin(memory []byte) (cuda.Ptr, error) {
	addr, err := s.comm.Device().Pin(memory)
	if err != nil {
		s.unpinned = append(s.unpinned, memory) // A proxy may still use it.
		return 0, err
	}
	s.pins = append(s.pins, device.Pinned{Memory: memory, Addr: addr})
	return addr, nil
}

// poolRefs keeps a pool allocated while other ranks of its process may touch it. Within a process, a mapping does not. pools.mu guards it.
type poolRefs struct {
	id    uint64
	count int         // of references to this pool
	held  []*poolRefs // the other pools to which this rank has a reference
}

// pools are those of this process that may still get references.
var pools = struct {
	mu   sync.Mutex
	byID map[uint64]*poolRefs
}{byID: map[uint64]*poolRefs{}}

func (v *poolRefs) name() uint64 {
	pools.mu.Lock()
	defer pools.mu.Unlock()
	if v.id == 0 {
		v.id = random.Uint64() | 1
		pools.byID[v.id] = v
	}
	return v.id
}

// acquire reports whether the pool is still there.
func (v *poolRefs) acquire(id uint64) bool {
	pools.mu.Lock()
	defer pools.mu.Unlock()
	theirs := pools.byID[id]
	if theirs != nil {
		theirs.count++
		v.held = append(v.held, theirs)
	}
	return theirs != nil
}

// release follows the rank's last kernel.
func (v *poolRefs) release() {
	pools.mu.Lock()
	defer pools.mu.Unlock()
	for _, theirs := range v.held {
		theirs.count--
	}
	v.held = nil
	delete(pools.byID, v.id)
}

// isHeld is also true until release.
func (v *poolRefs) isHeld() bool {
	pools.mu.Lock()
	defer pools.mu.Unlock()
	return v.count > 0 || pools.byID[v.id] != nil
}
