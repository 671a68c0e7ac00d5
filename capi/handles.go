package main

import (
	"sync"
	"sync/atomic"

	"goccl/core"
)

// A handle has these fields, from its high bits down:
//   - the core's generation, which tells a forked child's handles from its parent's
//   - the table's tag
//   - how often the slot has been used
//   - the slot
const (
	slotBits = 22
	useBits  = 30
	tagBits  = 3

	tagShift        = slotBits + useBits
	generationShift = tagShift + tagBits
	lastUse         = (1<<useBits - 1) << slotBits

	pageSize = 1 << 10
)

// coreGeneration is set before any handle is made.
var coreGeneration uint64

var (
	comms   = table[comm]{tag: 1, noun: "communicator"}
	works   = table[work]{tag: 2, noun: "work"}
	groups  = table[ncclGroup]{tag: 3, noun: "group"}
	windows = table[window]{tag: 4, noun: "window"}
	workers = table[worker]{tag: 5, noun: "worker"}
)

// table gives C integers that stand for Go objects. No handle is issued twice, and get takes no lock.
type table[T any] struct {
	tag   uint64
	noun  string
	pages [1 << slotBits / pageSize]atomic.Pointer[page[T]]

	mu    sync.Mutex // held to add and remove
	slots uint64     // how many have ever been used
	free  []uint64   // the next handle of each vacant slot
}

type page[T any] [pageSize]atomic.Pointer[entry[T]]

type entry[T any] struct {
	handle uint64
	value  *T
}

// slot returns a handle's slot, or nil if its page does not exist.
func (t *table[T]) slot(handle uint64) *atomic.Pointer[entry[T]] {
	index := handle % (1 << slotBits)
	if p := t.pages[index/pageSize].Load(); p != nil {
		return &p[index%pageSize]
	}
	return nil
}

func (t *table[T]) add(value *T) (uint64, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var handle uint64
	switch last := len(t.free) - 1; {
	case last >= 0:
		handle, t.free = t.free[last], t.free[:last]
	case t.slots == 1<<slotBits:
		return 0, newError(core.ErrInvalidUsage, "%d %s handles are in use; free those that are finished", t.slots, t.noun)
	default:
		if t.slots%pageSize == 0 {
			t.pages[t.slots/pageSize].Store(new(page[T]))
		}
		handle = coreGeneration<<generationShift | t.tag<<tagShift | t.slots
		t.slots++
	}
	t.slot(handle).Store(&entry[T]{handle, value})
	return handle, nil
}

func (t *table[T]) get(handle uint64) (*T, error) {
	if slot := t.slot(handle); slot != nil {
		if e := slot.Load(); e != nil && e.handle == handle {
			return e.value, nil
		}
	}
	return nil, t.unknown(handle)
}

// all iterates over the values. It may miss one that is added meanwhile.
func (t *table[T]) all(yield func(*T) bool) {
	t.mu.Lock()
	slots := t.slots
	t.mu.Unlock()
	for index := range slots {
		if e := t.slot(index).Load(); e != nil && !yield(e.value) {
			return
		}
	}
}

// remove frees a handle, and returns its value. It succeeds only once for each handle.
func (t *table[T]) remove(handle uint64) (*T, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	value, err := t.get(handle)
	if err != nil {
		return nil, err
	}
	t.slot(handle).Store(nil)
	if handle&lastUse != lastUse { // a slot that has run out of handles is retired
		t.free = append(t.free, handle+1<<slotBits)
	}
	return value, nil
}

// destroyed reports whether a handle is one of this table's that is no longer good.
func (t *table[T]) destroyed(handle uint64) bool {
	_, err := t.get(handle)
	return err != nil && handle>>tagShift == coreGeneration<<tagBits|t.tag
}

func (t *table[T]) unknown(handle uint64) error {
	generation, tag := handle>>generationShift, handle>>tagShift%(1<<tagBits)
	switch {
	case handle == 0:
		return badArgument("the %s handle is NULL", t.noun)
	case tag != t.tag || generation > coreGeneration:
		return badArgument("%#x is not a %s handle", handle, t.noun)
	case generation < coreGeneration:
		return badArgument("this %s was inherited through fork; only the process that made it can use it", t.noun)
	default:
		return badArgument("this %s has been destroyed", t.noun)
	}
}
